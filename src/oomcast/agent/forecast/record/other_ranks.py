"""The rows that the other ranks get, from the same samplers that choose rank 0's."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from oomcast.agent import patching

MAX_RANKS = 16


class RankRows(list[Any]):
    peers: list[list[Any]]


class _Branch:
    """One rank's view of a sampler that must be drawn from only once."""

    def __init__(self, sampler: Any, batches: Iterator[Any]) -> None:
        self._sampler, self._batches = sampler, batches

    def __iter__(self) -> Iterator[Any]:
        return self._batches

    def __len__(self) -> int:
        return len(self._sampler)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._sampler, name)


def install() -> None:
    patching.wrap(torch.utils.data.BatchSampler, "__iter__")(_by_rank)

    @patching.when_imported("accelerate.data_loader")
    def _(module: Any) -> None:
        patching.wrap(module.BatchSamplerShard, "__iter__")(_by_process)


def _by_rank(original: Any, batcher: Any) -> Any:
    sampler = batcher.sampler
    if not isinstance(sampler, torch.utils.data.DistributedSampler) or sampler.rank:
        return original(batcher)
    ranks = range(1, min(sampler.num_replicas, MAX_RANKS))
    others = [original(_with(batcher, sampler=_with(sampler, rank=rank))) for rank in ranks]
    return _together(original(batcher), others)


def _by_process(original: Any, shard: Any) -> Any:
    if shard.num_processes == 1 or shard.process_index:
        return original(shard)
    branches = itertools.tee(shard.batch_sampler, min(shard.num_processes, MAX_RANKS))
    own, *others = (
        original(_with(shard, process_index=rank, batch_sampler=_Branch(shard.batch_sampler, b)))
        for rank, b in enumerate(branches)
    )
    return _together(own, others)


def _with(value: Any, **changes: Any) -> Any:
    changed = copy.copy(value)
    vars(changed).update(changes)
    return changed


def _together(own: Iterable[Any], others: list[Iterator[Any]]) -> Iterator[RankRows]:
    for batch in own:
        rows = RankRows(batch)
        rows.peers = [next(other, batch) for other in others]
        yield rows
