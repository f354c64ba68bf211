"""Chooses, for one micro-batch, its parts and the cheapest level at which each fits."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass

from oomcast.agent.guard.splitting.rows import BatchRows, Shape
from oomcast.agent.guard.techniques.levels import Level

_PASS_COST = 256  # tokens of padding that take about as long as starting one more pass


@dataclass
class Part:
    rows: list[int]
    level: Level
    shape: Shape
    smallest: bool = False  # it cannot be divided further
    filler: bool = False  # run only to keep step with the other ranks


@dataclass
class PartPlanner:
    ladder: list[Level]
    fits: Callable[[Level, Shape], bool]
    may_fit: Callable[[Level, Shape], bool]  # worth trying, where the alternative is slower

    def cheap(self, shape: Shape) -> Level | None:
        """The level at which a shape fits whole with no loss of speed, if there is one."""
        free = (level for level in self.ladder if not level.costly and not level.fused)
        return next((level for level in free if self.fits(level, shape)), None)

    def level(self, shape: Shape) -> Level:
        """For a shape that cannot be divided. The strongest is tried even if it seems hopeless."""
        free = [level for level in self.ladder if not level.costly and not level.fused]
        usable = self.ladder[len(free) - 1 :]
        return next((level for level in usable if self.may_fit(level, shape)), self.ladder[-1])

    def whole(self, rows: BatchRows) -> Part:
        cheap = self.cheap(rows.shape)
        smallest = cheap is None or rows.count == 1
        return Part(list(range(rows.count)), cheap or self.level(rows.shape), rows.shape, smallest)

    def divide(self, rows: BatchRows, units: list[list[int]], trim: Collection[str]) -> list[Part]:
        """Longest first, cut where the padding saved is worth one more pass."""
        order = sorted(units, key=lambda unit: -rows.length(unit, trim))
        lengths = [rows.length(unit, trim) for unit in order]
        levels = [self.level((len(order[0]), length)) for length in lengths]
        cost, cut = [0.0] * (len(order) + 1), [0] * len(order)
        for first in reversed(range(len(order))):
            cost[first] = math.inf
            for end in range(first + 1, len(order) + 1):
                shape = ((end - first) * len(order[0]), lengths[first])
                alone = end == first + 1
                if not alone and not self._joins(levels[first], levels[end - 1], shape):
                    break
                total = _PASS_COST + shape[0] * shape[1] + cost[end]
                if total < cost[first]:
                    cost[first], cut[first] = total, end
        parts, first = [], 0
        while first < len(order):
            parts += self._confirmed(rows, order[first : cut[first]], levels[first], trim)
            first = cut[first]
        return parts

    def _joins(self, level: Level, own: Level, shape: Shape) -> bool:
        return (own == level or not level.costly) and self.fits(level, shape)

    def _confirmed(
        self, rows: BatchRows, units: list[list[int]], level: Level, trim: Collection[str]
    ) -> list[Part]:
        """Rows padded on different sides, or in different fields, are longer together."""
        part = part_of(rows, units, level, trim)
        if len(units) == 1 or self.fits(level, part.shape):
            return [part]
        halves = units[: len(units) // 2], units[len(units) // 2 :]
        return [part for half in halves for part in self._confirmed(rows, half, level, trim)]


def part_of(rows: BatchRows, units: list[list[int]], level: Level, trim: Collection[str]) -> Part:
    indices = [row for side in zip(*units, strict=True) for row in side]  # chosen, then rejected
    return Part(indices, level, (len(indices), rows.length(indices, trim)), len(units) == 1)


def stretch(parts: list[Part], count: int, rows: BatchRows, trim: Collection[str]) -> list[Part]:
    """Exactly `count` parts, by halving the largest, and then by repeating the smallest."""
    parts = list(parts)
    while len(parts) < count:
        part = max(parts, key=lambda part: len(part.rows))
        if part.smallest or len(part.rows) == 1:
            last = parts[-1]
            parts.append(Part(last.rows, last.level, last.shape, True, filler=True))
            continue
        middle, place = len(part.rows) // 2, parts.index(part)
        halves = part.rows[:middle], part.rows[middle:]
        parts[place : place + 1] = [
            part_of(rows, [[r] for r in h], part.level, trim) for h in halves
        ]
    return parts
