"""A model of PyTorch's CUDA caching allocator."""

from oomcast.allocator.addresses import Addresses, DriverAddresses
from oomcast.allocator.core import Allocator, OutOfMemory
from oomcast.allocator.settings import Settings, settings_text

__all__ = ["Addresses", "Allocator", "DriverAddresses", "OutOfMemory", "Settings", "settings_text"]
