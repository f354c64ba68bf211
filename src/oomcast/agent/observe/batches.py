"""Describes a batch: its shapes, the values that affect memory, and its rows in the dataset.

Only tensors on the host are read, so a real GPU is never waited for.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch

from oomcast.agent import pytree
from oomcast.agent.forecast.model.signature import Field, Signature
from oomcast.common.capture.memory import Batch

if TYPE_CHECKING:
    import numpy

IGNORED_LABEL = -100
LAYOUT_KEYS = ("grid_thw", "image_sizes", "spatial_shapes", "tgt_sizes")


@dataclasses.dataclass
class BatchInfo:
    """What is known of one batch, without the batch itself."""

    signature: Signature
    rows: list[int]  # in the batch's own order; empty when the dataset has no indices
    row_lengths: list[int]
    counts: tuple[int, ...]  # of labels and real tokens, which some losses size their tensors by
    joined_lengths: tuple[int, ...] = ()  # of its rows, if they are joined and not padded

    def record(self) -> Batch:
        """The batch as a capture stores it."""
        shapes, longest = self.signature.shapes(), max(self.joined_lengths, default=0)
        return Batch(shapes, self.longest_first(), self.signature.length, longest)

    def summary(self) -> str:
        return f"{self.signature.size} rows x {self.signature.length} tokens"

    def longest_first(self) -> list[int]:
        """The batch's dataset rows, from the longest to the shortest."""
        count, lengths = len(self.rows), self.joined_lengths or self.row_lengths
        if not count or not lengths or len(lengths) % count:
            return self.rows
        # Preference pairs are collated as all the chosen rows, then all the rejected.
        order = sorted(range(count), key=lambda index: -max(lengths[index::count]))
        return [self.rows[index] for index in order]


def describe(batch: object, rows: object = None) -> BatchInfo:
    """Describe a batch. `rows` is what the sampler gave for it, if that is known."""
    leaves = dict(_leaves(batch))
    tensors = {name: leaf for name, leaf in leaves.items() if not isinstance(leaf, Field)}
    fields = [Field(name, str(leaf.dtype), tuple(leaf.shape)) for name, leaf in tensors.items()]
    if not any(len(field.shape) > 1 for field in fields):  # The loop will tokenize or pad.
        fields += [leaf for leaf in leaves.values() if isinstance(leaf, Field)]
    contents = _Contents()
    for name, tensor in tensors.items():
        contents.read(name, tensor)
    indices, lengths = indices_of(rows), contents.sequence_lengths
    # With more sequences than rows, each row is a pack of several, whose length is the batch's.
    joined = lengths if 1 < len(lengths) == len(indices) else ()
    layout = (*contents.layout, *joined)  # Attention may run on each joined row by itself.
    signature = Signature(tuple(fields), *_size_and_length(fields), tuple(contents.flags), layout)
    return BatchInfo(signature, indices, contents.row_lengths, tuple(contents.counts), joined)


class _Contents:
    """The few facts about a batch's values that change what a model does with it."""

    def __init__(self) -> None:
        self.flags: list[bool] = []
        self.layout: list[int] = []
        self.counts: list[int] = []
        self.row_lengths: list[int] = []
        self.sequence_lengths: tuple[int, ...] = ()  # in a batch that is one row of several

    def read(self, name: str, tensor: torch.Tensor | numpy.ndarray) -> None:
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

    def _unnamed(self, values: numpy.ndarray) -> None:
        """Read a tensor of a tuple, which has no name, as a mask or as labels by what it holds."""
        if values.min() >= 0 and values.max() == 1:
            self._mask(values)
        else:  # Labels that ignore no token look just like token ids, so both count as labels.
            self._labels(values)

    def _grid(self, values: numpy.ndarray) -> None:
        for row in values.tolist():
            self.layout += [int(math.prod(row)), *map(int, row)]

    def _mask(self, values: numpy.ndarray) -> None:
        lengths = (values != 0).sum(1).tolist()
        self.flags.append(min(lengths) < values.shape[1])
        self.counts.append(sum(lengths))
        if len(lengths) == len(self.row_lengths):
            lengths = list(map(max, lengths, self.row_lengths))
        self.row_lengths = lengths

    def _labels(self, values: numpy.ndarray) -> None:
        """Count the labels after the shift by one, all labels, and the columns from the first label
        on.
        """
        columns = (values != IGNORED_LABEL).sum(0)
        total, first = int(columns.sum()), int((columns != 0).argmax())
        self.counts[:0] = [total - int(columns[0]), total, values.shape[1] - first]

    def _positions(self, values: numpy.ndarray) -> None:
        """Count the sequences that are packed into the batch: each starts at position 0."""
        starts = int((values == 0).sum())
        self.flags.append(starts > values.shape[0])
        self.counts.append(starts)
        if values.shape[0] == 1:
            bounds = [*(values[0] == 0).nonzero()[0].tolist(), values.shape[1]]
            self.sequence_lengths = tuple(end - start for start, end in itertools.pairwise(bounds))


def _on_host(tensor: torch.Tensor | numpy.ndarray) -> numpy.ndarray | None:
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


def _is_raw_row(item: object) -> bool:
    """Whether this is a string or a list of token ids."""
    return isinstance(item, str) or (isinstance(item, list) and isinstance([*item[:1], 0][0], int))


def _size_and_length(fields: list[Field]) -> tuple[int, int]:
    """The batch's number of rows, and its length in tokens, or 0 if it has no tokens."""
    matrices = [field for field in fields if len(field.shape) > 1]
    tokens = [field for field in matrices if field.name.endswith("input_ids")]
    tokens = tokens or [field for field in matrices if "int" in field.dtype][:1]
    if tokens:
        return tokens[0].shape[0], max(field.shape[-1] for field in tokens)
    first = next((field for field in [*matrices, *fields] if field.shape), None)
    if first is None:
        return 0, 0
    return first.shape[0], first.shape[1] if len(first.shape) == 3 else 0


def indices_of(rows: Any) -> list[int]:
    """The dataset's indices, from what a sampler gave for one batch."""
    if rows is None:
        return []
    try:
        return [int(row) for row in rows] if hasattr(rows, "__iter__") else [int(rows)]
    except (TypeError, ValueError, RuntimeError):  # an iterable dataset, or keys of another sort
        return []
