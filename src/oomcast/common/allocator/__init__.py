"""This package is a model of PyTorch's CUDA caching allocator, which makes the same decisions.

PyTorch reserves large segments from the driver, splits them into blocks for tensors, and caches the
blocks that are freed. So a job can run out of memory while its tensors alone would fit. Given a
job's requests, the model says how much is reserved, and which request fails.

- core.py: the allocator's decisions (`Allocator`). Start here.
- blocks.py: blocks, and the pools of free ones.
- addresses.py: where the driver places each segment.
- settings.py: the options of `PYTORCH_CUDA_ALLOC_CONF`.
"""

from oomcast.common.allocator.addresses import Addresses, DriverAddresses
from oomcast.common.allocator.core import Allocator, CachedBlocks, OutOfMemory
from oomcast.common.allocator.settings import Settings, settings_text

__all__ = [
    "Addresses",
    "Allocator",
    "CachedBlocks",
    "DriverAddresses",
    "OutOfMemory",
    "Settings",
    "settings_text",
]
