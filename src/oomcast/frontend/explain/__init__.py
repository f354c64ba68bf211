"""Turns pasted logs and memory snapshots into evidence."""
