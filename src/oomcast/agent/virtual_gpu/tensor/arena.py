"""Host memory that costs nothing until it is touched, however large."""

from __future__ import annotations

import collections
import ctypes
import mmap
import sys
import threading
from typing import Any

import torch

from oomcast.agent.virtual_gpu import torch_private

# MAP_NORESERVE lets a mapping exceed RAM, and lets the process fork afterwards.
_FLAGS = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | (0x4000 if sys.platform == "linux" else 0)
_REGION = 2**40
_OWN_MAPPING = 2**16  # bytes from which zeros are better mapped than written

_regions: list[mmap.mmap] = []
_spare: dict[int, list[int]] = collections.defaultdict(list)  # addresses, by power of two
_lock = threading.Lock()
_next = _end = 0


def take(size: int) -> tuple[int, int]:
    """A range of addresses that no other live tensor has, and its class for `give`."""
    power = max(size - 1, 511).bit_length()
    try:
        return _spare[power].pop(), power
    except IndexError:
        return _extend(1 << power), power


def give(address: int, power: int) -> None:
    _spare[power].append(address)


def _extend(size: int) -> int:
    global _next, _end
    with _lock:
        if _next + size > _end:
            _regions.append(mmap.mmap(-1, max(size, _REGION), flags=_FLAGS))
            _next = ctypes.addressof(ctypes.c_char.from_buffer(_regions[-1]))
            _end = _next + len(_regions[-1])
        _next += size
        return _next - size


def zeroed(size: int) -> Any:
    """A storage that may be written to."""
    if size < _OWN_MAPPING:
        return torch_private.storage_of(torch.zeros(size, dtype=torch.uint8))
    mapping = mmap.mmap(-1, size, flags=_FLAGS)
    return torch_private.storage_of(torch.frombuffer(mapping, dtype=torch.uint8))
