"""Starts a command with the agent in each of its Python processes."""
