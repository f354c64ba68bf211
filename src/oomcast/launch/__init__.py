"""Starts a command with the agent in each of its Python processes."""

from oomcast.launch.barrier import barrier_warning
from oomcast.launch.job import launch

__all__ = ["barrier_warning", "launch"]
