"""One table for each area: a message's name, then its English and its Chinese."""
