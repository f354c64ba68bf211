"""Decides how long a dry run may go on: for its time budget, or longer if it has good reason."""

from __future__ import annotations

import time

from oomcast.agent.forecast.record.scheduler import MicroBatchScheduler

MIN_STEPS = 3  # that are forecast whatever the time budget
OVERTIME = 120.0  # seconds, beyond all of its budgets, for what cannot be left half done
IDLE_SECONDS = 20.0  # A longer gap before training is not counted against the time budget.
# How many budgets a launch may take.
FIX_BUDGETS = 3  # for a fix to get as far as the job that failed
REVISIT_BUDGETS = 2  # to get as far as an earlier launch
UNBOUNDED_BUDGETS = 1.5  # to execute the heaviest batches that it has seen


class TimeBudget:
    """The time of one launch, which counts from its first micro-batch."""

    def __init__(self, scheduler: MicroBatchScheduler) -> None:
        self._scheduler, self._recorder = scheduler, scheduler.recorder
        self.seconds = self._recorder.request.time_budget
        self._overrun = 0.0  # seconds that the steps were allowed beyond the budget
        self._checked_at = time.monotonic()

    @property
    def _is_fix(self) -> bool:
        return bool(self._recorder.request.cover_step or self._recorder.request.read_step)

    def is_spent(self) -> bool:
        """Whether there is no time for another step."""
        elapsed = self._recorder.elapsed
        if elapsed <= self.seconds or self._scheduler.step < MIN_STEPS:
            return False
        if elapsed > self.seconds * self._budgets_allowed():
            return True
        self._overrun = elapsed - self.seconds
        return False

    def is_far_over(self) -> bool:
        """Whether the job must end at once. Call it often: a long gap counts as idle time."""
        earlier, self._checked_at = self._checked_at, time.monotonic()
        if not self._scheduler.micro_batches and self._checked_at - earlier > IDLE_SECONDS:
            self._recorder.began += self._checked_at - earlier  # It was busy with its data.
        budgets = FIX_BUDGETS if self._is_fix else REVISIT_BUDGETS
        return self._recorder.elapsed > budgets * self.seconds + OVERTIME

    def replay_deadline(self) -> float:
        """The time by which replay should be done: half a budget after the steps."""
        return self._recorder.began + self._overrun + 1.5 * self.seconds

    def last_step_read(self) -> int:
        """The step up to which the batches have been read ahead."""
        ahead = len(self._scheduler.coming()) // max(self._scheduler.accumulation, 1)
        return self._recorder.tracker.steps_done + ahead

    def _budgets_allowed(self) -> float:
        asked = self._recorder.request.revisit
        # Such a batch could only be estimated, and that may leave the verdict unknown.
        has_unbounded = self._scheduler.selector.has_unbounded
        if self._is_fix and (has_unbounded or self._is_short_of_failure()):
            return FIX_BUDGETS
        reached = max([asked.last_change, *asked.checked[-1:]])
        if reached and self._recorder.position <= reached + MIN_STEPS:
            return REVISIT_BUDGETS
        return UNBOUNDED_BUDGETS if has_unbounded else 1

    def _is_short_of_failure(self) -> bool:
        """Whether this forecast of a fix has yet to get as far as the job that failed."""
        request = self._recorder.request
        if self._recorder.tracker.steps_done < request.cover_step:
            return True
        return self.last_step_read() < request.read_step
