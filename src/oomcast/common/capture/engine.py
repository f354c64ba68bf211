"""The capture's records of a rollout engine. Sizes are bytes, on one of its GPUs."""

from __future__ import annotations

import math
from dataclasses import dataclass

# The names of the two allocations whose sizes follow from the share.
FREE_CHECK = "vllm.free_check"  # At its start, vLLM wants all of its share to be free.
CACHE = "vllm.kv_cache"
STEPS = 100  # Shares are given to two decimal places.


@dataclass
class EngineBudget:
    """How vLLM divides its share of a GPU. It is written as the engine starts."""

    version: str
    share: float  # its `gpu_memory_utilization`
    bytes_per_share: int  # that a share of 1 would give it
    weights: int
    activations: int
    compiling: int  # that are taken from the cache at a first start, while it compiles the model
    graphs: int
    libraries: int  # outside PyTorch
    kv_cache: int  # negative if the share does not even hold the rest
    kv_per_token: int
    least_kv_cache: int  # for one sequence of `max_model_len`
    max_model_len: int
    tensor_parallel: int = 1
    sleeps: bool = False
    share_is_set: bool = True  # by the job, and not chosen by a library or given as bytes

    @property
    def missing(self) -> int:
        """How much more its share would have to be for it to start. Negative if it starts."""
        return self.least_kv_cache + self.compiling - self.kv_cache

    def cache_at(self, share: float) -> int:
        return self.kv_cache + round((share - self.share) * self.bytes_per_share)

    def share_for(self, cache: int) -> float:
        """The least share that leaves this much cache, even at a first start."""
        more = (cache + self.compiling - self.kv_cache) / self.bytes_per_share
        return math.ceil((self.share + more) * STEPS) / STEPS


@dataclass
class ShareRange:
    """The values of `gpu_memory_utilization` with which the whole run was replayed to fit."""

    lowest: float  # with which the engine starts
    highest: float | None  # None if the job does not fit even with the lowest
