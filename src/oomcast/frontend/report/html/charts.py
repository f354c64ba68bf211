"""Computes the SVG geometry of charts, so that a page stays small and needs no library."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from oomcast.common.messages.text import Text

Words = Text | str
Points = Sequence[tuple[float, float]]
LEFT, RIGHT, TOP, BOTTOM = 62, 14, 26, 28  # margins, in pixels
WIDE, HALF = 1080, 520  # the width of a chart that fills a row, and of one that shares it


class Tip(NamedTuple):
    """A tooltip, which shows when the pointer is near its point."""

    x: float
    y: float
    lines: Sequence[Words]


@dataclass
class Chart:
    """One chart, whose x axis runs from `first` to `last`, and y axis from 0 to `highest`.

    The methods take values of the data. The lists hold positions in the picture, in pixels.
    """

    first: float
    last: float
    highest: float
    width: int = WIDE
    height: int = 250
    paths: list[tuple[str, str]] = field(default_factory=list)  # class and outline
    legend: list[tuple[str, Words]] = field(default_factory=list)
    x_ticks: list[tuple[float, Words]] = field(default_factory=list)
    y_ticks: list[tuple[float, str]] = field(default_factory=list)
    limits: list[float] = field(default_factory=list)
    marks: list[tuple[float, float, Words]] = field(default_factory=list)
    tips: list[Tip] = field(default_factory=list)

    def x(self, value: float) -> float:
        share = (value - self.first) / (self.last - self.first or 1)
        return round(LEFT + share * (self.width - LEFT - RIGHT), 1)

    def y(self, value: float) -> float:
        share = value / (1.04 * self.highest or 1)
        return round(self.height - BOTTOM - share * (self.height - TOP - BOTTOM), 1)

    def _outline(self, points: Points) -> str:
        return "M" + "L".join(f"{self.x(x)},{self.y(y)}" for x, y in points)

    def area(self, kind: str, label: Words, points: Points, base: Points = ()) -> None:
        """Fill the area between `points` and `base`, which is the x axis by default."""
        base = base or [(points[0][0], 0), (points[-1][0], 0)]
        self.paths.append((f"area {kind}", self._outline([*points, *reversed(base)]) + "Z"))
        if label:
            self.legend.append((kind, label))

    def column(self, kind: str, place: int, value: float) -> None:
        """Draw a histogram's column at index `place`. Even one row in a million is visible."""
        top = max(value, self.highest / 80) if value else 0
        self.area(kind, "", [(place + 0.06, top), (place + 0.94, top)])

    def limit(self, value: float, label: Words) -> None:
        self.limits.append(self.y(value))
        self.legend.append(("dashed", label))

    def mark(self, x: float, y: float, label: Words) -> None:
        self.marks.append((self.x(x), self.y(y), label))

    def tip(self, x: float, y: float, lines: Sequence[Words]) -> None:
        self.tips.append(Tip(self.x(x), self.y(y), lines))

    def count_along(self) -> None:
        """Put whole numbers on the x axis."""
        found = ticks(self.last - self.first, self.width // 130, self.first, self.last)
        self.x_ticks = [(self.x(tick), f"{tick:,}") for tick in found]

    def count_up(self, unit: int = 1, word: Callable[[int], str] = "{:,}".format) -> None:
        """Put whole multiples of `unit` on the y axis."""
        found = ticks(self.highest / unit, 6, 0, self.highest / unit)
        self.y_ticks = [(self.y(tick * unit), word(tick)) for tick in found]

    def bytes_up(self) -> None:
        """Put sizes on the y axis."""
        unit, name = (2**30, "GiB") if self.highest >= 2**31 else (2**20, "MiB")
        self.count_up(unit, lambda tick: f"{tick:,} {name}")


def ticks(span: float, count: int, low: float, high: float) -> range:
    """Return about `count` whole, round numbers from `low` to `high`."""
    power = 10 ** int(math.log10(max(span / count, 1)))
    step = next(size * power for size in (1, 2, 5, 10) if size * power >= span / count)
    return range(math.ceil(low / step) * step, int(high) + 1, step)
