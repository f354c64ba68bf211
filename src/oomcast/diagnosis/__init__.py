"""One set of rules from evidence to ranked causes."""
