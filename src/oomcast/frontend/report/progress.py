"""Says what a dry run is doing, and how much longer its steps should take."""

from __future__ import annotations

import collections
import math

from oomcast.common.capture.file import Capture
from oomcast.common.capture.job import Work
from oomcast.common.capture.memory import Coverage
from oomcast.common.messages.text import Text, text

PACE_SECONDS = (
    10  # The pace is taken over so long, since executed steps are far slower than others.
)


class Status:
    """Follows one forecast. Times are seconds, on any one clock."""

    def __init__(self, time_budget: float) -> None:
        self._budget, self._began = time_budget, math.inf
        self._seen: collections.deque[tuple[float, Coverage]] = collections.deque()

    def describe(self, capture: Capture, now: float) -> Text:
        coverage = capture.last(Coverage)
        if coverage is None:
            self._seen.clear()  # The job may have been launched again.
            return text("progress.loading" if capture.all(Work) else "progress.importing")
        if coverage.finished or coverage.steps == coverage.total_steps:
            return text("progress.finishing")
        self._note(coverage, now)
        before = self._seen[-2][1] if len(self._seen) > 1 else Coverage()
        is_executing = coverage.steps - before.steps == coverage.executed - before.executed
        doing = text("progress.executing" if is_executing else "progress.replaying")
        most, expected = max(self._began + self._budget - now, 0), self._expected(coverage)
        if expected < most:
            return text("progress.left", doing=doing, seconds=math.ceil(expected))
        return text("progress.budget_left", doing=doing, seconds=math.ceil(most))

    def _note(self, coverage: Coverage, now: float) -> None:
        if not self._seen or coverage.steps < self._seen[-1][1].steps:
            self._began, self._seen = now, collections.deque()
        if not self._seen or coverage.steps > self._seen[-1][1].steps:
            self._seen.append((now, coverage))
        while len(self._seen) > 2 and self._seen[0][0] < now - PACE_SECONDS:
            self._seen.popleft()

    def _expected(self, coverage: Coverage) -> float:
        """The time that the remaining steps would take at the present pace."""
        (began, first), (now, _) = self._seen[0], self._seen[-1]
        if coverage.total_steps is None or first.steps == coverage.steps:
            return math.inf
        pace = (now - began) / (coverage.steps - first.steps)
        return (coverage.total_steps - coverage.steps) * pace
