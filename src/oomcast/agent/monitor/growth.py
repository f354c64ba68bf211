"""Tells a leak from longer batches and from the allocator's cache, by each step's figures."""

from __future__ import annotations

import collections
import itertools
import math
import statistics

from oomcast.common.capture.memory import Step

WINDOW = 8  # steps in which a leak must show
SETTLING = 2  # steps that make the optimizer's state and the libraries' workspaces
_MATERIAL = 0.02  # of the limit: what grows by less in the whole run does not matter
_NOTICEABLE = 0.15  # of what was reserved once the job had settled
_ASSUMED_STEPS = 10_000  # in a loop that does not say how long it is
_REMEMBERED = 512


class GrowthTrend:
    def __init__(self) -> None:
        self.steps: collections.deque[Step] = collections.deque(maxlen=_REMEMBERED)
        self._settled: Step | None = None
        self._longest: Step | None = None  # the one with the highest peak
        self._count = 0

    def add(self, step: Step) -> None:
        self._count += 1
        self.steps.append(step)
        if self._count == SETTLING:
            self._settled = self._longest = step
        elif self._longest and step.peak_allocated > self._longest.peak_allocated:
            self._longest = step

    def _recent(self, count: int) -> list[Step]:
        count = min(count, self._count - SETTLING + 1)
        return list(itertools.islice(reversed(self.steps), max(count, 0)))[::-1]

    def leak(self, limit: int, total_steps: int | None, window: int = WINDOW) -> int:
        """The bytes that each step leaves behind, if nearly every one does and that matters."""
        recent = self._recent(window)
        rises = [b.allocated - a.allocated for a, b in itertools.pairwise(recent)]
        if len(recent) < window or sum(rise <= 0 for rise in rises) > window // WINDOW:
            return 0
        # Without the largest rise, which may be something that is made once.
        steady = (sum(rises) - max(rises)) / (len(rises) - 1)
        if steady * (total_steps or _ASSUMED_STEPS) < _MATERIAL * limit:
            return 0
        return sum(rises) // len(rises) if max(rises) < 4 * steady else int(steady)

    def fatal_step(self, growth: int, limit: int) -> int:
        last = self.steps[-1]
        transient = max(step.peak_allocated - step.allocated for step in self._recent(WINDOW))
        return last.step + 1 + max(0, limit - last.allocated - transient) // growth

    def harmless(self) -> tuple[str, Step, Step] | None:
        """Why more is reserved although no more survives a step: the kind, then and now."""
        then, now = self._settled, self.steps[-1]
        if then is None or self._longest is None or self._count < SETTLING + WINDOW:
            return None
        grown = now.reserved - then.reserved
        if grown <= _NOTICEABLE * then.reserved or 4 * (now.allocated - then.allocated) > grown:
            return None
        needed = self._longest.peak_allocated - then.peak_allocated
        if 2 * needed >= grown and _volume(self._longest) > _volume(then):
            return "long-batch", then, self._longest
        return ("cache", then, now) if 2 * needed < grown else None

    def typical(self) -> tuple[int, int]:
        """The median step's peak and length."""
        if not self.steps:
            return 0, 0
        lengths = [step.batch.length if step.batch else 0 for step in self.steps]
        peaks = [step.peak_allocated for step in self.steps]
        return statistics.median_low(peaks), statistics.median_low(lengths)


def _volume(step: Step) -> int:
    return sum(map(math.prod, step.batch.shapes.values())) if step.batch else 0
