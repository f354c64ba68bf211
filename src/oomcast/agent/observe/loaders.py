"""Watches PyTorch's and accelerate's data loaders, to learn which dataset rows each batch holds.

This is the one module that uses the private parts of `torch.utils.data`.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any

from torch.utils.data import dataloader

from oomcast.agent import patching
from oomcast.agent.observe.batches import BatchInfo, describe

if TYPE_CHECKING:
    from accelerate.data_loader import DataLoaderShard

LoaderIterator = dataloader._BaseDataLoaderIter
MAX_SAMPLER_DEPTH = 8  # samplers wrapped in one another


class Loaders:
    """Calls `on_batch` as the job receives each batch, which may be later than it was loaded.

    A forecast sets `supply` to read ahead of the job, and `exchange` to run another batch in place
    of the one that the job asked for. It sets `prepare` for batches that are not yet tensors.
    """

    def __init__(self, on_batch: Callable[[BatchInfo], None]) -> None:
        self.on_batch = on_batch
        self.supply: Callable[[LoaderIterator], tuple[object, BatchInfo]] = self._load_next
        self.exchange: Callable[[object, BatchInfo], object] = lambda batch, info: batch
        self.prepare: Callable[[object, object], tuple[object, BatchInfo]] = as_it_is
        self._loaded: collections.deque[BatchInfo] = collections.deque(maxlen=2)
        self._depth = 0  # loaders that are at work beneath the one that the job called
        self._original_next: Callable[[LoaderIterator], object] = next

    def install(self) -> None:
        # Workers are sent their indices well ahead, so these wait in a queue for their batch.
        patching.wrap(LoaderIterator, "_next_index")(_note_indices)
        patching.wrap(LoaderIterator, "_reset")(_forget_indices)
        patching.wrap(LoaderIterator, "__next__")(self._next)
        patching.when_imported("accelerate.data_loader")(self._watch_accelerate)

    def load(self, iterator: LoaderIterator) -> tuple[object, BatchInfo, object]:
        """The iterator's next batch, its description, and its rows as the sampler gave them."""
        outer, self._loaded = self._loaded, collections.deque(maxlen=1)
        self._depth += 1  # A dataset may draw on a loader of its own.
        try:
            batch = self._original_next(iterator)
        finally:
            self._depth -= 1
            self._loaded = outer
        queue = notes_on(iterator).get("indices")
        rows = queue.popleft() if queue else None
        rows = rows if getattr(iterator, "_in_order", True) else None
        return *self.prepare(batch, rows), rows

    def _load_next(self, iterator: LoaderIterator) -> tuple[object, BatchInfo]:
        return self.load(iterator)[:2]

    def _next(self, original: Callable[..., object], iterator: LoaderIterator) -> object:
        self._original_next = original
        batch, info = self.supply(iterator)
        self._loaded.append(info)
        return batch if self._depth else self._hand_over(batch, info)

    def _hand_over(self, batch: object, info: BatchInfo) -> object:
        self.on_batch(info)
        return self.exchange(batch, info)

    def _watch_accelerate(self, module: ModuleType) -> None:
        for kind in (module.DataLoaderShard, module.DataLoaderDispatcher):
            patching.wrap(kind, "__iter__")(self._iterate_one_behind)

    def _iterate_one_behind(
        self, original: Callable[..., Iterator[object]], loader: DataLoaderShard
    ) -> Iterator[object]:
        """Iterate over one of accelerate's loaders, and match each batch with its description.

        Such a loader reads one batch ahead of the one that it hands over.
        """
        iterator, recent = original(loader), collections.deque[BatchInfo](maxlen=2)
        while True:
            outer, self._loaded = self._loaded, recent
            self._depth += 1
            try:
                holder = [next(iterator)]
            except StopIteration:
                return
            finally:
                self._depth -= 1
                self._loaded = outer
            if not recent or hasattr(loader, "_fetch_batches"):  # A dispatcher cuts new batches.
                info = describe(holder[0])
            else:
                info = recent[-1 if loader.end_of_dataloader else 0]
            # A variable that held the batch here would keep it on the GPU for longer.
            yield self._hand_over(holder.pop(), info)


def as_it_is(batch: object, rows: object) -> tuple[object, BatchInfo]:
    return batch, describe(batch, rows)


def notes_on(iterator: LoaderIterator) -> dict[str, Any]:
    """A dictionary in which to keep facts about an iterator, until it starts its next epoch."""
    notes: dict[str, Any] = vars(iterator).setdefault("_oomcast", {})
    return notes


def collate(iterator: LoaderIterator, rows: Sequence[int]) -> object:
    """The batch that the iterator's loader would make of these rows."""
    kind = dataloader._DatasetKind
    fetcher = kind.create_fetcher(kind.Map, iterator._dataset, True, iterator._collate_fn, False)
    return fetcher.fetch(rows)


def collates_rows(iterator: LoaderIterator) -> bool:
    """Whether the loader makes each batch from rows that can be asked for by their indices."""
    return bool(iterator._auto_collation and iterator._dataset_kind == dataloader._DatasetKind.Map)


def length_of(iterator: LoaderIterator) -> int | None:
    """The number of batches that an iterator will give, if its sampler knows that."""
    try:
        return len(iterator)
    except (TypeError, NotImplementedError):
        return None


def makers_of(iterator: LoaderIterator) -> list[object]:
    """The dataset, the collator and the samplers: all that decides what the batches hold."""
    return [iterator._dataset, iterator._collate_fn, *samplers_of(iterator)]


def samplers_of(iterator: LoaderIterator) -> list[object]:
    """The iterator's samplers, from the outermost to the one that picks the rows."""
    found, sampler = list[object](), getattr(iterator, "_index_sampler", None)
    while sampler is not None and len(found) < MAX_SAMPLER_DEPTH:
        found.append(sampler)
        inner = getattr(sampler, "batch_sampler", None)
        sampler = getattr(sampler, "sampler", None) if inner is None else inner
    return found


def _note_indices(original: Callable[..., object], iterator: LoaderIterator) -> object:
    indices = original(iterator)
    notes_on(iterator).setdefault("indices", collections.deque()).append(indices)
    return indices


def _forget_indices(
    original: Callable[..., object], iterator: LoaderIterator, *args: object, **kwargs: object
) -> object:
    notes_on(iterator).clear()
    return original(iterator, *args, **kwargs)
