"""Hands out host addresses for fake tensors. They cost no RAM until touched, however large."""

from __future__ import annotations

import collections
import ctypes
import mmap
import sys
import threading

import torch

from oomcast.agent.virtual_gpu import torch_private

# MAP_NORESERVE lets a mapping exceed RAM, and lets the process fork afterwards.
_FLAGS = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | (0x4000 if sys.platform == "linux" else 0)
_REGION = 2**40
_MIN_MAPPED_BYTES = 2**16  # From this size, zeros are cheaper to map than to write.

_regions: list[mmap.mmap] = []
_spare: dict[int, list[int]] = collections.defaultdict(list)  # free addresses, by size class
_lock = threading.Lock()
_next = _end = 0  # the unused part of the last region


def take(size: int) -> tuple[int, int]:
    """Reserve addresses that no other live tensor has. Returns the first, and a size class."""
    power = max(size - 1, 511).bit_length()
    try:
        return _spare[power].pop(), power
    except IndexError:
        return _extend(1 << power), power


def give(address: int, power: int) -> None:
    """Return what `take` reserved, for reuse."""
    _spare[power].append(address)


def _extend(size: int) -> int:
    """Cut `size` new bytes from the last region, mapping another region if it is full."""
    global _next, _end
    with _lock:
        if _next + size > _end:
            _regions.append(mmap.mmap(-1, max(size, _REGION), flags=_FLAGS))
            _next = ctypes.addressof(ctypes.c_char.from_buffer(_regions[-1]))
            _end = _next + len(_regions[-1])
        _next += size
        return _next - size


def zeroed(size: int) -> torch.UntypedStorage:
    """A writable storage of zeros. A large one takes RAM only for the pages that are written."""
    if size < _MIN_MAPPED_BYTES:
        return torch_private.storage_of(torch.zeros(size, dtype=torch.uint8))
    mapping = mmap.mmap(-1, size, flags=_FLAGS)
    return torch_private.storage_of(torch.frombuffer(mapping, dtype=torch.uint8))
