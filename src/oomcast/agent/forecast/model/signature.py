"""This module describes a batch by the few facts that decide how much memory it takes."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple


class Field(NamedTuple):
    """One tensor of a batch, such as `input_ids`."""

    name: str
    dtype: str
    shape: tuple[int, ...]


class Signature(NamedTuple):
    """A batch's shapes, and the facts about its contents that change what a model runs.

    Batches with equal signatures are expected to make the same allocations.
    """

    fields: tuple[Field, ...] = ()
    size: int = 0  # rows
    length: int = 0  # tokens, after padding
    flags: tuple[bool, ...] = ()  # whether each mask hides anything; whether rows are packed
    layout: tuple[int, ...] = ()  # sizes that are given as values, such as each image's grid

    def shapes(self) -> dict[str, list[int]]:
        return {field.name: list(field.shape) for field in self.fields}

    @functools.lru_cache(maxsize=8192)  # noqa: B019  (a signature is a value)
    def point(self, counts: tuple[int, ...] = ()) -> Point:
        """Return this batch as templates see it.

        `counts` are its numbers of labels and real tokens, for a job whose sizes depend on those.
        """
        outline = tuple((field.name, field.dtype, len(field.shape)) for field in self.fields)
        dimensions = tuple(size for field in self.fields for size in field.shape)
        return Point(
            tokens=self.size * self.length,
            elements=sum(math.prod(field.shape) for field in self.fields),
            values=(*counts, *dimensions, *self.layout),
            length=self.length,
            family=(outline, self.size, self.flags, len(self.layout), len(counts)),
            other_costs=(*counts, max(self.layout, default=0), *self.flags),
        )


class Point(NamedTuple):
    """A batch as a point in the space of dimensions over which templates are fitted.

    Batches of one `family` have the same tensors, rows and flags. They are expected to run the same
    code, at sizes that follow from `values`.
    """

    tokens: int  # rows x padded length
    elements: int  # in all of the batch's tensors
    values: tuple[int, ...]  # the variables that sizes are fitted to
    length: int
    family: tuple[object, ...]
    other_costs: tuple[int, ...]  # further quantities, of which more never takes less memory

    @property
    def sort_key(self) -> tuple[int, int, tuple[int, ...]]:
        """Orders points from light to heavy, even those of different families."""
        return self.tokens, self.elements, self.values

    def outweighs(self, other: Point) -> bool:
        """Whether this batch is at least as large in every way, and so bounds `other`'s memory."""
        return (
            self.tokens >= other.tokens
            and self.elements >= other.elements
            and self.length >= other.length
            and all(map(int.__ge__, self.other_costs, other.other_costs))
        )


NO_BATCH = Signature().point()  # for a span that takes no batch, such as an optimizer update
