"""Runs inside the job, and wires the rest together when torch is first imported."""
