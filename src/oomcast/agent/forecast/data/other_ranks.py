"""Finds the rows that the other ranks would get, from the samplers that choose rank 0's.

Only rank 0 runs in a forecast, but another rank may get the longest batch.
"""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Sized
from types import ModuleType
from typing import TYPE_CHECKING, TypeVar

import torch

from oomcast.agent import patching

if TYPE_CHECKING:
    from accelerate.data_loader import BatchSamplerShard

T = TypeVar("T")
MAX_RANKS = 16  # whose batches are forecast


class RankRows(list[int]):
    """The rows of rank 0's batch. `peers` has those of ranks 1 and up at the same step."""

    peers: list[list[int]]


class _Branch:
    """Stands in for a sampler on one rank, and yields that rank's copy of the sampler's batches.

    The sampler itself must be drawn from only once.
    """

    def __init__(self, sampler: Sized, batches: Iterator[list[int]]) -> None:
        self._sampler, self._batches = sampler, batches

    def __iter__(self) -> Iterator[list[int]]:
        return self._batches

    def __len__(self) -> int:
        return len(self._sampler)

    def __getattr__(self, name: str) -> object:
        return getattr(self._sampler, name)


def install() -> None:
    patching.wrap(torch.utils.data.BatchSampler, "__iter__")(_by_rank)

    @patching.when_imported("accelerate.data_loader")
    def _(module: ModuleType) -> None:
        patching.wrap(module.BatchSamplerShard, "__iter__")(_by_process)


def _by_rank(
    original: Callable[..., Iterator[list[int]]], batcher: torch.utils.data.BatchSampler
) -> Iterator[list[int]]:
    sampler = batcher.sampler
    if not isinstance(sampler, torch.utils.data.DistributedSampler) or sampler.rank:
        return original(batcher)
    ranks = range(1, min(sampler.num_replicas, MAX_RANKS))
    others = [original(_with(batcher, sampler=_with(sampler, rank=rank))) for rank in ranks]
    return _together(original(batcher), others)


def _by_process(
    original: Callable[..., Iterator[list[int]]], shard: BatchSamplerShard
) -> Iterator[list[int]]:
    if shard.num_processes == 1 or shard.process_index:
        return original(shard)
    branches = itertools.tee(shard.batch_sampler, min(shard.num_processes, MAX_RANKS))
    own, *others = (
        original(_with(shard, process_index=rank, batch_sampler=_Branch(shard.batch_sampler, b)))
        for rank, b in enumerate(branches)
    )
    return _together(own, others)


def _with(value: T, **changes: object) -> T:
    """A shallow copy, with some attributes changed."""
    changed = copy.copy(value)
    vars(changed).update(changes)
    return changed


def _together(own: Iterable[list[int]], others: list[Iterator[list[int]]]) -> Iterator[RankRows]:
    for batch in own:
        rows = RankRows(batch)
        rows.peers = [next(other, batch) for other in others]
        yield rows
