"""Watches a real run: each step's memory, why it grows, and what was alive at a failure."""
