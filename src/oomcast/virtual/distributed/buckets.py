"""DDP's buckets. C++ makes them on the device of the weights, which it takes for the CPU."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from oomcast import patching
from oomcast.forecast.journal import ALLOCATE
from oomcast.virtual.machine import machine
from oomcast.virtual.tags import gpu_of
from oomcast.virtual.thread import placing

_cards: dict[int, int] = {}  # by the id of a reducer, which takes no attributes


def install() -> None:
    @patching.wrap(dist.Reducer, "__init__")
    def build(original: Any, reducer: Any, weights: list[Any], *args: Any, **kwargs: Any) -> None:
        _cards[id(reducer)] = gpu_of(weights[0])
        with _making_buckets(_cards[id(reducer)]):
            original(reducer, weights, *args, **kwargs)

    @patching.wrap(dist.Reducer, "_rebuild_buckets")
    def rebuild(original: Any, reducer: Any) -> Any:
        with _making_buckets(_cards[id(reducer)]):
            return original(reducer)


@contextlib.contextmanager
def _making_buckets(gpu: int) -> Iterator[None]:
    before = len(machine.journal.events)
    with placing(gpu):
        yield
    for code, allocation in list(itertools.islice(machine.journal.events, before, None)):
        if code == ALLOCATE:
            allocation.kind = "gradients"
