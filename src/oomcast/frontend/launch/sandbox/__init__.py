"""The kernel's half of the write barrier, which keeps a dry run from changing files."""
