"""Follows steps, batches and the owners of memory, on a virtual or a real GPU."""
