"""Chooses how to run a micro-batch so that it fits: in which parts, with which techniques."""
