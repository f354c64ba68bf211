"""Reads a training loader ahead of the job, so that the heaviest batches can be run early."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import random
import re
import sys
import time
import weakref
from collections.abc import Iterator

import torch

from oomcast.agent import pytree
from oomcast.agent.forecast.record.spans import SpanRecorder
from oomcast.agent.observe import loaders
from oomcast.agent.observe.batches import BatchInfo
from oomcast.agent.observe.loaders import LoaderIterator
from oomcast.agent.virtual_gpu.dispatch import modes
from oomcast.agent.virtual_gpu.journal import ALLOCATE

MAX_BYTES = 128 * 2**20
MAX_BATCHES = 4096
TIME_SHARE = 0.1  # of the time budget, for one read
WRAPPED = re.compile("data|collat|transform|config")  # attributes that hold a part of a loader


@dataclasses.dataclass
class PrefetchedBatch(BatchInfo):
    """A batch that is kept on the host, and so can be executed at any time.

    `peers` are the batches that ranks 1 and up get at the same step.
    """

    batch: object = None
    peers: list[PrefetchedBatch] = dataclasses.field(default_factory=list)
    prefetcher: Prefetcher | None = None
    number: int = 0  # its position in the epoch


class Prefetcher:
    """Holds the batches of one epoch that have been loaded and not yet given to the job."""

    def __init__(self, recorder: SpanRecorder, iterator: LoaderIterator) -> None:
        self._recorder, self._iterator = recorder, weakref.ref(iterator)
        self._waiting: collections.deque[tuple[object, BatchInfo] | Exception] = collections.deque()
        self._loaded: weakref.WeakValueDictionary[int, PrefetchedBatch] = (
            weakref.WeakValueDictionary()
        )
        self._count = 0
        self._bytes = 0
        self._ended = False
        self._settings: dict[tuple[int, str], object] = {}  # of the loader, after the last read
        self.samplers = loaders.samplers_of(iterator)
        self.length = loaders.length_of(iterator)  # batches in the epoch, once that is known

    def take(self, iterator: LoaderIterator) -> tuple[object, BatchInfo]:
        """The job's next batch: one that was read ahead, or else a new one."""
        if not self._waiting:
            return self._load(iterator)
        waiting = self._waiting.popleft()
        if isinstance(waiting, Exception):
            try:
                raise waiting
            finally:
                del waiting  # Its traceback holds this frame, which would make a reference cycle.
        return waiting

    def after(self, number: int) -> list[PrefetchedBatch]:
        """The batches after this one that have been read ahead."""
        return [prefetched for at, prefetched in list(self._loaded.items()) if at > number]

    def read(self, count: int) -> bool:
        """Load up to `count` more batches, if the last read is used up. Returns whether it did."""
        iterator = self._iterator()
        if self._waiting or self._ended or iterator is None or count <= 0:
            return False
        if self._recorder.request.revisit.data_changes:
            return False
        deadline = time.monotonic() + TIME_SHARE * self._recorder.request.time_budget
        self._bytes = 0
        try:
            with modes.host_only():  # Only a loader that never uses the GPU is read ahead.
                for _ in range(min(count, MAX_BATCHES)):
                    self._waiting.append(self._load(iterator))
                    if self._bytes > MAX_BYTES or time.monotonic() > deadline:
                        break
        except Exception as error:  # The data has ended, or a row is bad. `take` raises it in turn.
            self._ended, is_end = True, isinstance(error, StopIteration)
            if is_end:
                self.length = self._count
            self._waiting.append(error.with_traceback(None) if is_end else error)
        self._settings = _settings_of(loaders.makers_of(iterator))
        return True

    def is_outdated(self, batch: PrefetchedBatch) -> bool:
        """Whether the job has changed its loader since this batch was read ahead.

        A curriculum does, when it raises the collator's length in the middle of an epoch.
        """
        iterator = self._iterator()
        if iterator is None or not self._settings:
            return False
        if self._waiting and self._settings != _settings_of(loaders.makers_of(iterator)):
            return True
        if not (batch.rows and loaders.collates_rows(iterator)):
            return False
        with _same_randomness(), modes.host_only():
            # If two more tries differ from each other too, the shapes are simply random.
            tries = (self._collate(iterator, batch.rows)[1] for _ in range(2))
            shapes = next(tries).signature.shapes()
            return shapes != batch.signature.shapes() and shapes == next(tries).signature.shapes()

    def _load(self, iterator: LoaderIterator) -> tuple[object, BatchInfo]:
        journal = self._recorder.journal
        start = len(journal.events)
        batch, info, rows = self._recorder.tracker.loaders.load(iterator)
        on_gpu = any(event[0] == ALLOCATE for event in journal.events[start:])
        if on_gpu or self._recorder.activity == "evaluation":
            return batch, info
        batch = pytree.map_tensors(batch, self._keep)
        prefetched = PrefetchedBatch(
            **vars(info), batch=pytree.map_tensors(batch, lambda tensor: tensor), prefetcher=self
        )
        prefetched.number, self._count = self._count, self._count + 1
        self._loaded[prefetched.number] = prefetched
        if peers := getattr(rows, "peers", None):
            with _same_randomness():
                prefetched.peers = [self._load_peer(iterator, other) for other in peers]
        return batch, prefetched

    def _load_peer(self, iterator: LoaderIterator, rows: list[int]) -> PrefetchedBatch:
        batch, info = self._collate(iterator, rows)
        return PrefetchedBatch(**vars(info), batch=pytree.map_tensors(batch, self._keep))

    def _collate(self, iterator: LoaderIterator, rows: list[int]) -> tuple[object, BatchInfo]:
        return self._recorder.tracker.loaders.prepare(loaders.collate(iterator, rows), rows)

    def _keep(self, tensor: torch.Tensor) -> torch.Tensor:
        self._bytes += tensor.numel() * tensor.element_size()
        # A tensor from a loader's worker is in shared memory, and holds a file descriptor open.
        return tensor.clone() if tensor.is_shared() and not tensor.is_cuda else tensor


def _settings_of(makers: list[object], depth: int = 3) -> dict[tuple[int, str], object]:
    """The numbers and switches in these objects' attributes, and in the objects that they wrap."""
    found: dict[tuple[int, str], object] = {}
    for maker in makers:
        attributes = dict(getattr(maker, "__dict__", {}))
        found |= {(id(maker), k): v for k, v in attributes.items() if type(v) in (int, bool)}
        wrapped = [value for name, value in attributes.items() if WRAPPED.search(name)]
        found |= _settings_of(wrapped, depth - 1) if depth else {}
    return found


@contextlib.contextmanager
def _same_randomness() -> Iterator[None]:
    """Leave this rank's random generators as they were: another rank would draw from its own."""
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
    def supply(iterator: LoaderIterator) -> tuple[object, BatchInfo]:
        notes = loaders.notes_on(iterator)
        if "prefetcher" not in notes:
            notes["prefetcher"] = Prefetcher(recorder, iterator)
        prefetcher: Prefetcher = notes["prefetcher"]
        return prefetcher.take(iterator)

    recorder.tracker.loaders.supply = supply
