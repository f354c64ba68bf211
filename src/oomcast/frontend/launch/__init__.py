"""Starts a command with the agent in each of its Python processes."""

from oomcast.frontend.launch.job import launch, launch_from
from oomcast.frontend.launch.sandbox.barrier import barrier_warning

__all__ = ["barrier_warning", "launch", "launch_from"]
