"""A model of PyTorch's CUDA caching allocator."""

from oomcast.common.allocator.addresses import Addresses, DriverAddresses
from oomcast.common.allocator.core import Allocator, OutOfMemory
from oomcast.common.allocator.settings import Settings, settings_text

__all__ = ["Addresses", "Allocator", "DriverAddresses", "OutOfMemory", "Settings", "settings_text"]
