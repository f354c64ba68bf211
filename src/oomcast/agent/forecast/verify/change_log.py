"""Keeps the changes that were found in a job, and says which steps must be looked at again."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import sys
from dataclasses import dataclass

from oomcast.agent.forecast.model.trace import AllocationTrace
from oomcast.agent.forecast.record.spans import Span, SpanRecorder
from oomcast.common import debug
from oomcast.common.capture.changes import Change, Revisit, Window
from oomcast.common.terms import ChangeKind

MAX_WINDOW = 32  # micro-batches. A change that began among more is first narrowed down by checks.
PROBES = 12  # the checks of one launch, for each change that is being narrowed down
MAX_UNSETTLED = 12  # changes. With more, it is quicker to execute every step.
MAX_STREAK = 3  # disagreements with no skipped step between them, before a job is irregular
SETTLING_STEPS = 3  # A job may still be setting itself up in these, so no change is reported.


@dataclass
class Finding:
    """A change, with the positions between which it began."""

    change: Change
    after: int  # the last position at which the job was seen not to have changed
    position: int  # the one at which it was seen to have
    settled: bool  # Everything between the two is replayed just as it ran.


class ChangeLog:
    """Starts new templates at each change, and follows what an earlier launch asked for.

    A position is a step's number in this process, counted from 1.
    """

    def __init__(self, recorder: SpanRecorder) -> None:
        self.irregular = False  # The job changes so often that no template holds.
        self.last_predicted = 0  # the last position with a micro-batch that a template stands for
        self._recorder = recorder
        self._findings: list[Finding] = []
        self._streak: list[Finding] = []
        self._allocations: dict[int, int] = {}  # of each step's first micro-batch in a window
        recorder.before_sample.append(self._span_ended)

    # These two are read late, since a copy on standby gets another request.
    @functools.cached_property
    def _executed(self) -> set[int]:
        return set(self._recorder.request.revisit.executed)

    @functools.cached_property
    def _windows(self) -> list[Window]:
        return sorted(self._recorder.request.revisit.windows, key=lambda window: window.last)

    @property
    def must_execute(self) -> bool:
        """Whether an earlier launch asked for all of this step to be replayed just as it runs."""
        return self._recorder.position in self._executed or self.in_window

    @property
    def in_window(self) -> bool:
        position = self._recorder.position
        return any(window.first <= position <= window.last for window in self._windows)

    def found(
        self, kind: ChangeKind, after: int, settled: bool, growth: int = 0, site: str | None = None
    ) -> Finding:
        """Note a change that began after this position and shows now, and start new templates."""
        recorder = self._recorder
        after = min(after, recorder.position - 1)
        change = Change(kind, recorder.step_at(recorder.position), recorder.step_at(after + 1))
        change.growth, change.site = growth, site
        debug.log("schedule", f"the job has changed: {change}")
        self._findings.append(finding := Finding(change, after, recorder.position, settled))
        if self._streak and self.last_predicted > self._streak[-1].position:
            self._streak.clear()
        self._streak.append(finding)
        if len(self._streak) > MAX_STREAK:
            self.give_up(*self._streak)
        recorder.relearn()
        return finding

    def began_at(self, position: int) -> None:
        """Note that a sign of the latest change was first seen at this position."""
        if self._findings and self._findings[-1].after < position:
            finding = self._findings[-1]
            finding.after = position - 1
            finding.change.step = finding.change.earliest = self._recorder.step_at(position)

    def give_up(self, *findings: Finding) -> None:
        """Take these findings for noise in a job that is irregular, and not for changes."""
        self.irregular = True
        self._findings = [finding for finding in self._findings if finding not in findings]

    def step_begins(self) -> None:
        """Start new templates if a window has just ended, since the job changed within it."""
        if self._windows and self._windows[0].last < self._recorder.position:
            self._close_windows()
            self._recorder.relearn()

    def changes(self) -> list[Change]:
        """Return the changes to report, once the job has ended."""
        self._close_windows()
        findings = sorted(self._findings, key=lambda finding: finding.position)
        return [finding.change for finding in findings if finding.position > SETTLING_STEPS]

    def revisit(self, accumulation: int) -> Revisit:
        """Return what another launch must do to settle the changes that are not settled."""
        unsettled = [finding for finding in self._findings if not finding.settled]
        revisit = Revisit(last_change=max((each.position for each in unsettled), default=0))
        if len(unsettled) > MAX_UNSETTLED or (self.irregular and self.last_predicted):
            revisit.every_step = True
            return revisit
        for finding in unsettled:
            after, steps = finding.after, finding.position - finding.after
            # The step before a window is executed too, so that the tensors it leaves are real.
            revisit.checked.append(after)
            if steps <= max(MAX_WINDOW // max(accumulation, 1), 2):
                window = Window(after + 1, finding.position, finding.change, _command())
                revisit.windows.append(window)
            else:
                revisit.checked += [after + steps * n // PROBES for n in range(1, PROBES + 1)]
        return revisit

    def _span_ended(self, span: Span, trace: AllocationTrace) -> None:
        if span.kind == "step" and self._windows and self.in_window:
            self._allocations.setdefault(self._recorder.position, len(trace.allocations))

    def _close_windows(self) -> None:
        """Keep the change of each window that has ended, unless it was found again within it.

        It is not found again if the window's own batches had no template to be compared with.
        """
        while self._windows and self._windows[0].last < self._recorder.position:
            window = self._windows.pop(0)
            found = any(window.first <= each.position <= window.last for each in self._findings)
            if window.command == _command() and not (found or self.irregular):
                change = window.change
                if change.earliest < change.step and (position := self._jump(window)):
                    step = change.step - (window.last - position)
                    change = dataclasses.replace(change, step=step, earliest=step)
                self._findings.append(Finding(change, window.first - 1, window.last, True))

    def _jump(self, window: Window) -> int | None:
        """Return the position at which the number of allocations jumps, if one stands out."""
        counts = [
            (at, n) for at, n in self._allocations.items() if window.first <= at <= window.last
        ]
        jumps = sorted((abs(n - before), at) for (_, before), (at, n) in itertools.pairwise(counts))
        return jumps[-1][1] if len(jumps) > 1 and jumps[-1][0] > 2 * jumps[-2][0] else None


def _command() -> str:
    return " ".join(sys.argv)
