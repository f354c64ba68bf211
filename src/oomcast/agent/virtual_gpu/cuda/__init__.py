"""The CUDA runtime as Python sees it: devices, streams, events and random generators."""
