"""Batches as they leave a data loader: their shapes, and the dataset rows that they came from.

Only tensors on the host are read, so a real GPU is never waited for.
"""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import dataloader

from oomcast.agent import patching, pytree
from oomcast.agent.forecast.model.signature import Field, Signature
from oomcast.common.capture.memory import Batch

IGNORED_LABEL = -100
LAYOUT_KEYS = ("grid_thw", "image_sizes", "spatial_shapes", "tgt_sizes")


@dataclasses.dataclass
class BatchInfo:
    signature: Signature
    rows: list[int]  # in the batch's own order; empty when the dataset has no indices
    row_lengths: list[int]
    counts: tuple[int, ...]  # of labels and real tokens, which some losses size their tensors by

    def record(self) -> Batch:
        return Batch(self.signature.shapes(), self.longest_first(), self.signature.length)

    def longest_first(self) -> list[int]:
        count, lengths = len(self.rows), self.row_lengths
        if not count or not lengths or len(lengths) % count:
            return self.rows
        # Preference pairs are collated as all the chosen rows, then all the rejected.
        order = sorted(range(count), key=lambda index: -max(lengths[index::count]))
        return [self.rows[index] for index in order]


def describe(batch: Any, rows: Any = None) -> BatchInfo:
    leaves = dict(_leaves(batch))
    tensors = {name: leaf for name, leaf in leaves.items() if not isinstance(leaf, Field)}
    fields = [Field(name, str(leaf.dtype), tuple(leaf.shape)) for name, leaf in tensors.items()]
    if not any(len(field.shape) > 1 for field in fields):  # the loop itself will tokenize or pad
        fields += [leaf for leaf in leaves.values() if isinstance(leaf, Field)]
    contents = _Contents()
    for name, tensor in tensors.items():
        contents.read(name, tensor)
    signature = Signature(
        tuple(fields), *_size_and_length(fields), tuple(contents.flags), tuple(contents.layout)
    )
    return BatchInfo(signature, _indices(rows), contents.row_lengths, tuple(contents.counts))


class _Contents:
    """The few facts about a batch's values that change what a model does with it."""

    def __init__(self) -> None:
        self.flags: list[bool] = []
        self.layout: list[int] = []
        self.counts: list[int] = []
        self.row_lengths: list[int] = []

    def read(self, name: str, tensor: Any) -> None:
        if name.endswith(LAYOUT_KEYS):
            reader = self._grid
        elif name.endswith("mask"):
            reader = self._mask
        elif name.endswith("labels"):
            reader = self._labels
        elif name.endswith("position_ids"):
            reader = self._positions
        elif name.rpartition(".")[2].isdigit() and "float" not in str(tensor.dtype):
            reader = self._unnamed
        else:
            return
        if len(tensor.shape) == 2 and 0 not in tensor.shape:
            values = _on_host(tensor)
            if values is not None:
                reader(values)

    def _unnamed(self, values: Any) -> None:
        """One of a tuple, known only by what it holds."""
        if values.min() >= 0 and values.max() == 1:
            self._mask(values)
        else:  # labels need not hide anything, so they cannot be told from tokens
            self._labels(values)

    def _grid(self, values: Any) -> None:
        for row in values.tolist():
            self.layout += [int(math.prod(row)), *map(int, row)]

    def _mask(self, values: Any) -> None:
        lengths = (values != 0).sum(1).tolist()
        self.flags.append(min(lengths) < values.shape[1])
        self.counts.append(sum(lengths))
        if len(lengths) == len(self.row_lengths):
            lengths = list(map(max, lengths, self.row_lengths))
        self.row_lengths = lengths

    def _labels(self, values: Any) -> None:
        columns = (values != IGNORED_LABEL).sum(0)
        total, first = int(columns.sum()), int((columns != 0).argmax())
        self.counts[:0] = [total - int(columns[0]), total, values.shape[1] - first]

    def _positions(self, values: Any) -> None:
        starts = int((values == 0).sum())
        self.flags.append(starts > values.shape[0])
        self.counts.append(starts)


def _on_host(tensor: Any) -> Any:
    if not isinstance(tensor, torch.Tensor):
        return tensor
    try:
        return None if tensor.is_cuda else tensor.numpy()
    except (TypeError, RuntimeError):  # a dtype that NumPy lacks, or no NumPy at all
        return None


def _leaves(batch: object) -> Iterator[tuple[str, Any]]:
    """A batch's tensors and arrays by dotted name, and a `Field` for each column of raw text."""
    for path, value in pytree.leaves(batch, _is_column):
        name = ".".join(map(str, path))
        if isinstance(value, torch.Tensor):
            if not value.is_nested:
                yield name or "input", value
        elif _is_array(value):
            yield name or "input", value
        elif isinstance(value, str):
            yield name or "text", Field(name or "text", "text", (1, len(value)))
        elif isinstance(value, (list, tuple)) and value and _is_raw_row(value[0]):
            shape = (len(value), max(map(len, value)))
            yield name or "text", Field(name or "text", "text", shape)


def _is_array(value: object) -> bool:
    return hasattr(value, "__array_interface__") and hasattr(value, "shape")


def _is_column(path: pytree.Path, value: object) -> bool:
    """Whether to stop at this value: a list of numbers, of strings or of token lists."""
    if isinstance(value, (list, tuple)) and value:
        return isinstance(value[0], (int, float)) or all(map(_is_raw_row, value))
    return pytree.is_cache(value)


def _is_raw_row(item: Any) -> bool:
    return isinstance(item, str) or (isinstance(item, list) and isinstance([*item[:1], 0][0], int))


def _size_and_length(fields: list[Field]) -> tuple[int, int]:
    matrices = [field for field in fields if len(field.shape) > 1]
    tokens = [field for field in matrices if field.name.endswith("input_ids")]
    tokens = tokens or [field for field in matrices if "int" in field.dtype][:1]
    if tokens:
        return tokens[0].shape[0], max(field.shape[-1] for field in tokens)
    first = next((field for field in [*matrices, *fields] if field.shape), None)
    if first is None:
        return 0, 0
    return first.shape[0], first.shape[1] if len(first.shape) == 3 else 0


def _indices(rows: Any) -> list[int]:
    if rows is None:
        return []
    try:
        return [int(row) for row in rows] if hasattr(rows, "__iter__") else [int(rows)]
    except (TypeError, ValueError, RuntimeError):  # an iterable dataset, or keys of another sort
        return []


class Loaders:
    """Calls `on_batch` as the job receives each batch, which may be later than it was loaded."""

    def __init__(self, on_batch: Callable[[BatchInfo], None]) -> None:
        self.on_batch = on_batch
        self.loaded: collections.deque[BatchInfo] = collections.deque(maxlen=2)
        # A dry run reads ahead through the first, and runs other batches through the second.
        self.supply: Callable[[Any], tuple[Any, BatchInfo]] = lambda iterator: self.load(iterator)[
            :2
        ]
        self.exchange: Callable[[Any, BatchInfo], Any] = lambda batch, fetched: batch
        self._depth = 0
        self._original: Any = None

    def install(self) -> None:
        base = dataloader._BaseDataLoaderIter
        # Workers are sent their indices well ahead, so these wait in a queue for their batch.
        patching.wrap(base, "_next_index")(_note_indices)
        patching.wrap(base, "_reset")(_forget_indices)
        patching.wrap(base, "__next__")(self._next)
        patching.when_imported("accelerate.data_loader")(self._watch_accelerate)

    def load(self, iterator: Any) -> tuple[Any, BatchInfo, Any]:
        """The iterator's next batch, its description, and its rows as the sampler gave them."""
        outer, self.loaded = self.loaded, collections.deque(maxlen=1)
        self._depth += 1  # a dataset may draw on a loader of its own
        try:
            batch = self._original(iterator)
        finally:
            self._depth -= 1
            self.loaded = outer
        queue = notes_on(iterator).get("indices")
        rows = queue.popleft() if queue else None
        rows = rows if getattr(iterator, "_in_order", True) else None
        return batch, describe(batch, rows), rows

    def _next(self, original: Any, iterator: Any) -> Any:
        self._original = original
        batch, fetched = self.supply(iterator)
        self.loaded.append(fetched)
        return batch if self._depth else self._hand_over(batch, fetched)

    def _hand_over(self, batch: Any, fetched: BatchInfo) -> Any:
        self.on_batch(fetched)
        return self.exchange(batch, fetched)

    def _watch_accelerate(self, module: Any) -> None:
        # Its loaders read one batch ahead of the one that they hand over.
        for kind in (module.DataLoaderShard, module.DataLoaderDispatcher):
            patching.wrap(kind, "__iter__")(self._one_behind)

    def _one_behind(self, original: Any, loader: Any) -> Iterator[Any]:
        iterator, recent = original(loader), collections.deque[BatchInfo](maxlen=2)
        while True:
            outer, self.loaded = self.loaded, recent
            self._depth += 1
            try:
                holder = [next(iterator)]
            except StopIteration:
                return
            finally:
                self._depth -= 1
                self.loaded = outer
            if not recent or hasattr(loader, "_fetch_batches"):  # a dispatcher cuts them anew
                fetched = describe(holder[0])
            else:
                fetched = recent[-1 if loader.end_of_dataloader else 0]
            # A name for the batch here would keep it on the GPU for longer.
            yield self._hand_over(holder.pop(), fetched)


def notes_on(iterator: Any) -> dict[str, Any]:
    """Ours to write in, until the iterator starts again."""
    notes: dict[str, Any] = vars(iterator).setdefault("_oomcast", {})
    return notes


def collate(iterator: Any, rows: list[Any]) -> Any:
    """The batch that the iterator's loader would make of these rows."""
    kind = dataloader._DatasetKind
    fetcher = kind.create_fetcher(kind.Map, iterator._dataset, True, iterator._collate_fn, False)
    return fetcher.fetch(rows)


def samplers_of(iterator: Any) -> list[Any]:
    """From the outermost to the one that picks the rows."""
    found, sampler = list[Any](), getattr(iterator, "_index_sampler", None)
    while sampler is not None and len(found) < 8:
        found.append(sampler)
        inner = getattr(sampler, "batch_sampler", None)
        sampler = getattr(sampler, "sampler", None) if inner is None else inner
    return found


def _note_indices(original: Any, iterator: Any) -> Any:
    indices = original(iterator)
    notes_on(iterator).setdefault("indices", collections.deque()).append(indices)
    return indices


def _forget_indices(original: Any, iterator: Any, *args: Any, **kwargs: Any) -> Any:
    notes_on(iterator).clear()
    return original(iterator, *args, **kwargs)
