"""The cards that can be forecast."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Card:
    name: str
    capacity: int  # bytes, as `torch.cuda.get_device_properties().total_memory` reports them
    capability: tuple[int, int]
    multiprocessors: int
    overhead: int  # the CUDA context and libraries, outside PyTorch's allocator
    distributed_overhead: int  # the same for one rank of several, with NCCL
    vendor: str = "nvidia"
    measured: bool = True
    source: str = ""
