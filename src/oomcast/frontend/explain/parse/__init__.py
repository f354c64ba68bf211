"""Reads the facts out of a log: its failures, tracebacks, settings and progress."""
