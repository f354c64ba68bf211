"""Puts DDP's gradient buckets on the right GPU.

C++ makes them on the device of the weights, which it takes to be the CPU.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch
import torch.distributed as dist

from oomcast.agent import patching
from oomcast.agent.virtual_gpu.journal import ALLOCATE
from oomcast.agent.virtual_gpu.machine import machine
from oomcast.agent.virtual_gpu.tensor.storage_info import gpu_of
from oomcast.agent.virtual_gpu.thread_state import placing

T = TypeVar("T")

_gpus: dict[int, int] = {}  # Each reducer's GPU, by its id. A reducer takes no attributes.


def install() -> None:
    @patching.wrap(dist.Reducer, "__init__")
    def build(
        original: Callable[..., None],
        reducer: dist.Reducer,
        weights: list[torch.Tensor],
        *args: object,
        **kwargs: object,
    ) -> None:
        _gpus[id(reducer)] = gpu_of(weights[0])
        with _making_buckets(_gpus[id(reducer)]):
            original(reducer, weights, *args, **kwargs)

    @patching.wrap(dist.Reducer, "_rebuild_buckets")
    def rebuild(original: Callable[..., T], reducer: dist.Reducer) -> T:
        with _making_buckets(_gpus[id(reducer)]):
            return original(reducer)


@contextlib.contextmanager
def _making_buckets(gpu: int) -> Iterator[None]:
    """Put what the block allocates on this GPU, and count it as gradients."""
    before = len(machine.journal.events)
    with placing(gpu):
        yield
    for code, allocation in list(itertools.islice(machine.journal.events, before, None)):
        if code == ALLOCATE:
            allocation.kind = "gradients"
