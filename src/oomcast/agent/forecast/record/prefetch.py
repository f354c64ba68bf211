"""Reads a training loader ahead of the job, so that the most telling batches can be run first."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import itertools
import random
import sys
import time
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from oomcast.agent import pytree
from oomcast.agent.forecast.record.spans import SpanRecorder
from oomcast.agent.observe import batches
from oomcast.agent.observe.batches import BatchInfo
from oomcast.agent.virtual_gpu.dispatch import modes
from oomcast.agent.virtual_gpu.journal import ALLOCATE

MAX_BYTES = 128 * 2**20
MAX_BATCHES = 4096
TIME_SHARE = 0.1  # of the budget, for one read


@dataclasses.dataclass
class PrefetchedBatch(BatchInfo):
    """A batch that can be executed at any time. `peers` are those of ranks 1 and up."""

    batch: Any = None
    peers: list[PrefetchedBatch] = dataclasses.field(default_factory=list)
    prefetcher: Prefetcher | None = None
    number: int = 0  # in its epoch


class Prefetcher:
    """The batches of one iterator that have been loaded, and not yet trained on."""

    def __init__(self, recorder: SpanRecorder, iterator: Any) -> None:
        self._recorder, self._iterator = recorder, weakref.ref(iterator)
        self._waiting: collections.deque[tuple[Any, BatchInfo] | Exception] = collections.deque()
        self._loaded: weakref.WeakValueDictionary[int, PrefetchedBatch] = (
            weakref.WeakValueDictionary()
        )
        self._numbers = itertools.count()
        self._bytes = 0
        self._ended = False
        self.samplers = batches.samplers_of(iterator)

    def take(self, iterator: Any) -> tuple[Any, BatchInfo]:
        if not self._waiting:
            return self._load(iterator)
        if isinstance(self._waiting[0], Exception):
            raise self._waiting.popleft()  # type: ignore[misc]
        return self._waiting.popleft()  # type: ignore[return-value]

    def after(self, number: int) -> list[PrefetchedBatch]:
        return [prefetched for at, prefetched in list(self._loaded.items()) if at > number]

    def read(self, count: int) -> bool:
        """Load up to `count` more, once the last read is used up. Whether there is news."""
        iterator = self._iterator()
        if self._waiting or self._ended or iterator is None or count <= 0:
            return False
        deadline = time.monotonic() + TIME_SHARE * self._recorder.request.time_budget
        self._bytes = 0
        try:
            with modes.host_only():  # only a loader that has left the GPU alone is read ahead
                for _ in range(min(count, MAX_BATCHES)):
                    self._waiting.append(self._load(iterator))
                    if self._bytes > MAX_BYTES or time.monotonic() > deadline:
                        break
        except Exception as error:  # the end of the data, or a bad row: the job's, in its turn
            self._ended = True
            self._waiting.append(error.with_traceback(None) if _is_end(error) else error)
        return True

    def _load(self, iterator: Any) -> tuple[Any, BatchInfo]:
        journal = self._recorder.journal
        start = len(journal.events)
        batch, fetched, rows = self._recorder.tracker.loaders.load(iterator)
        on_gpu = any(event[0] == ALLOCATE for event in journal.events[start:])
        if on_gpu or self._recorder.activity == "evaluation":
            return batch, fetched
        batch = pytree.map_tensors(batch, self._keep)
        prefetched = PrefetchedBatch(
            **vars(fetched), batch=pytree.map_tensors(batch, lambda tensor: tensor), prefetcher=self
        )
        prefetched.number = next(self._numbers)
        self._loaded[prefetched.number] = prefetched
        if peers := getattr(rows, "peers", None):
            with _same_randomness():
                prefetched.peers = [self._load_peer(iterator, other) for other in peers]
        return batch, prefetched

    def _load_peer(self, iterator: Any, rows: list[int]) -> PrefetchedBatch:
        batch = pytree.map_tensors(batches.collate(iterator, rows), self._keep)
        return PrefetchedBatch(**vars(batches.describe(batch, rows)), batch=batch)

    def _keep(self, tensor: Any) -> Any:
        self._bytes += tensor.numel() * tensor.element_size()
        # What a worker has sent holds a file descriptor open.
        return tensor.clone() if not tensor.is_cuda and tensor.is_shared() else tensor


def _is_end(error: Exception) -> bool:
    return isinstance(error, StopIteration)


@contextlib.contextmanager
def _same_randomness() -> Iterator[None]:
    """Another rank's dataset draws from that rank's generators."""
    numpy = sys.modules.get("numpy.random")
    states = torch.get_rng_state(), random.getstate(), numpy and numpy.get_state()
    try:
        yield
    finally:
        torch.set_rng_state(states[0])
        random.setstate(states[1])
        if numpy:
            numpy.set_state(states[2])


def install(recorder: SpanRecorder) -> None:
    def supply(iterator: Any) -> tuple[Any, BatchInfo]:
        notes = batches.notes_on(iterator)
        if "window" not in notes:
            notes["window"] = Prefetcher(recorder, iterator)
        prefetcher: Prefetcher = notes["window"]
        return prefetcher.take(iterator)

    recorder.tracker.loaders.supply = supply
