"""Charts as SVG geometry. They are drawn here, so that a page is small and needs no library."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from oomcast.common.messages.text import Text

Words = Text | str
Points = Sequence[tuple[float, float]]
LEFT, RIGHT, TOP, BOTTOM = 62, 14, 26, 28
WIDE, HALF = 1080, 520


class Tip(NamedTuple):
    """What hovering near a point says."""

    x: float
    y: float
    lines: Sequence[Words]


@dataclass
class Chart:
    """Methods take data; fields hold positions within the picture."""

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
        base = base or [(points[0][0], 0), (points[-1][0], 0)]
        self.paths.append((f"area {kind}", self._outline([*points, *reversed(base)]) + "Z"))
        if label:
            self.legend.append((kind, label))

    def column(self, kind: str, place: int, value: float) -> None:
        """The `place`-th of a histogram's columns. One row in a million still shows."""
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
        found = ticks(self.last - self.first, self.width // 130, self.first, self.last)
        self.x_ticks = [(self.x(tick), f"{tick:,}") for tick in found]

    def count_up(self, unit: int = 1, word: Callable[[int], str] = "{:,}".format) -> None:
        found = ticks(self.highest / unit, 6, 0, self.highest / unit)
        self.y_ticks = [(self.y(tick * unit), word(tick)) for tick in found]

    def bytes_up(self) -> None:
        unit, name = (2**30, "GiB") if self.highest >= 2**31 else (2**20, "MiB")
        self.count_up(unit, lambda tick: f"{tick:,} {name}")


def ticks(span: float, highest: int, low: float, high: float) -> range:
    """Whole, round numbers from `low` to `high`, about `most` of them."""
    power = 10 ** int(math.log10(max(span / highest, 1)))
    step = next(size * power for size in (1, 2, 5, 10) if size * power >= span / highest)
    return range(math.ceil(low / step) * step, int(high) + 1, step)
