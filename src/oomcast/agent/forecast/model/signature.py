"""What decides the memory that a batch takes."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple


class Field(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]


class Signature(NamedTuple):
    fields: tuple[Field, ...] = ()
    size: int = 0  # rows
    length: int = 0  # tokens, after padding
    flags: tuple[bool, ...] = ()  # whether each mask hides anything; whether rows are packed
    layout: tuple[int, ...] = ()  # sizes that are given as values, such as each image's grid

    def shapes(self) -> dict[str, list[int]]:
        return {field.name: list(field.shape) for field in self.fields}

    @functools.lru_cache(maxsize=8192)  # noqa: B019  (a signature is a value)
    def point(self, counts: tuple[int, ...] = ()) -> Point:
        outline = tuple((field.name, field.dtype, len(field.shape)) for field in self.fields)
        dimensions = tuple(size for field in self.fields for size in field.shape)
        return Point(
            self.size * self.length,
            sum(math.prod(field.shape) for field in self.fields),
            (*counts, *dimensions, *self.layout),
            self.length,
            (outline, self.size, self.flags, len(self.layout), len(counts)),
            (*counts, max(self.layout, default=0), *self.flags),
        )


class Point(NamedTuple):
    """A batch as templates see it. Points sort from light to heavy.

    Batches of one `family` are expected to run the same code, at sizes that follow from `values`.
    """

    tokens: int
    elements: int
    values: tuple[int, ...]
    length: int
    family: tuple[object, ...]
    burdens: tuple[int, ...]  # further things of which more can only cost more

    def outweighs(self, other: Point) -> bool:
        return (
            self.tokens >= other.tokens
            and self.elements >= other.elements
            and self.length >= other.length
            and all(map(int.__ge__, self.burdens, other.burdens))
        )


NO_BATCH = Signature().point()
