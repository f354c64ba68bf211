"""Runs a whole job's allocations through the model of PyTorch's allocator."""
