"""Tells why a run's memory grows: a leak, larger batches, or only the allocator's cache."""

from __future__ import annotations

import collections
import itertools
import math
import statistics
from typing import Literal

from oomcast.common.capture.memory import Step

WINDOW = 8  # the steps in which a leak must show
WARMUP_STEPS = 2  # These make the optimizer's state and the libraries' workspaces.
_MIN_LEAK = 0.02  # What grows by less than this share of the limit in the whole run is ignored.
_MIN_GROWTH = 0.15  # Harmless growth is explained once it passes this share of what was reserved.
_ASSUMED_STEPS = 10_000  # for a loop that does not say how long it is
_MAX_STEPS_KEPT = 512


class GrowthTrend:
    """The memory figures of one GPU's recent steps, and what their trend means."""

    def __init__(self) -> None:
        self.steps: collections.deque[Step] = collections.deque(maxlen=_MAX_STEPS_KEPT)
        self._baseline: Step | None = None  # the last step of the warm-up
        self._highest: Step | None = None  # the step with the highest peak since then
        self._count = 0

    def add(self, step: Step) -> None:
        self._count += 1
        self.steps.append(step)
        if self._count == WARMUP_STEPS:
            self._baseline = self._highest = step
        elif self._highest and step.peak_allocated > self._highest.peak_allocated:
            self._highest = step

    def _recent(self, count: int) -> list[Step]:
        """The last `count` steps, or fewer, since none is from before the baseline."""
        count = min(count, self._count - WARMUP_STEPS + 1)
        return list(itertools.islice(reversed(self.steps), max(count, 0)))[::-1]

    def leak(self, limit: int, total_steps: int | None, window: int = WINDOW) -> int:
        """The bytes that each step leaves behind, or 0 if there is no leak that matters.

        Nearly every one of the last `window` steps must have left something.
        """
        recent = self._recent(window)
        rises = [b.allocated - a.allocated for a, b in itertools.pairwise(recent)]
        if len(recent) < window or sum(rise <= 0 for rise in rises) > window // WINDOW:
            return 0
        # The largest rise is left out, because it may be something that is made only once.
        steady = (sum(rises) - max(rises)) / (len(rises) - 1)
        if steady * (total_steps or _ASSUMED_STEPS) < _MIN_LEAK * limit:
            return 0
        return sum(rises) // len(rises) if max(rises) < 4 * steady else int(steady)

    def fatal_step(self, growth: int, limit: int) -> int:
        """The first step that will not fit, if each step leaves `growth` bytes behind."""
        last = self.steps[-1]
        transient = max(step.peak_allocated - step.allocated for step in self._recent(WINDOW))
        return last.step + 1 + max(0, limit - last.allocated - transient) // growth

    def harmless(self) -> tuple[Literal["long-batch", "cache"], Step, Step] | None:
        """Explain growth in reserved memory that is not a leak, or return None if there is none.

        Returns the reason (longer batches, or only cache), the baseline step, and the later step
        that shows the reason.
        """
        baseline, highest, now = self._baseline, self._highest, self.steps[-1]
        if baseline is None or highest is None or self._count < WARMUP_STEPS + WINDOW:
            return None
        grown = now.reserved - baseline.reserved
        kept = now.allocated - baseline.allocated
        if grown <= _MIN_GROWTH * baseline.reserved or 4 * kept > grown:
            return None
        needed = highest.peak_allocated - baseline.peak_allocated
        if 2 * needed < grown:
            return "cache", baseline, now
        if _batch_elements(highest) > _batch_elements(baseline):
            return "long-batch", baseline, highest
        return None

    def typical(self) -> tuple[int, int]:
        """The median of the steps' allocated peaks, and of their batches' lengths."""
        if not self.steps:
            return 0, 0
        lengths = [step.batch.length if step.batch else 0 for step in self.steps]
        peaks = [step.peak_allocated for step in self.steps]
        return statistics.median_low(peaks), statistics.median_low(lengths)


def _batch_elements(step: Step) -> int:
    return sum(map(math.prod, step.batch.shapes.values())) if step.batch else 0
