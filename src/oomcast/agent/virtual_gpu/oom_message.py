"""The text of an out-of-memory error, in the form that scripts and `explain` look for."""

from __future__ import annotations

from oomcast.common.allocator import Allocator


def message(gpu: int, requested: int, allocator: Allocator, capacity: int, overhead: int) -> str:
    used = allocator.reserved + overhead
    allowed = f"{_size(allocator.limit)} allowed; " if allocator.limit else ""
    return (
        f"CUDA out of memory. Tried to allocate {_size(requested)}. GPU {gpu} has a total capacity "
        f"of {_size(capacity)} of which {_size(max(capacity - used, 0))} is free. Including "
        f"non-PyTorch memory, this process has {_size(used)} memory in use. {allowed}Of the "
        f"allocated memory {_size(allocator.allocated)} is allocated by PyTorch, and "
        f"{_size(allocator.reserved - allocator.allocated)} is reserved by PyTorch but unallocated."
    )


def _size(size: int) -> str:
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if size > scale:
            return f"{size / scale:.2f} {unit}"
    return f"{size} bytes"
