"""DDP's buckets. C++ makes them on the device of the weights, which it takes for the CPU."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from oomcast.agent import patching
from oomcast.agent.virtual_gpu.journal import ALLOCATE
from oomcast.agent.virtual_gpu.machine import machine
from oomcast.agent.virtual_gpu.tensor.storage_info import gpu_of
from oomcast.agent.virtual_gpu.thread_state import placing

_gpus: dict[int, int] = {}  # by the id of a reducer, which takes no attributes


def install() -> None:
    @patching.wrap(dist.Reducer, "__init__")
    def build(original: Any, reducer: Any, weights: list[Any], *args: Any, **kwargs: Any) -> None:
        _gpus[id(reducer)] = gpu_of(weights[0])
        with _making_buckets(_gpus[id(reducer)]):
            original(reducer, weights, *args, **kwargs)

    @patching.wrap(dist.Reducer, "_rebuild_buckets")
    def rebuild(original: Any, reducer: Any) -> Any:
        with _making_buckets(_gpus[id(reducer)]):
            return original(reducer)


@contextlib.contextmanager
def _making_buckets(gpu: int) -> Iterator[None]:
    before = len(machine.journal.events)
    with placing(gpu):
        yield
    for code, allocation in list(itertools.islice(machine.journal.events, before, None)):
        if code == ALLOCATE:
            allocation.kind = "gradients"
