"""Follows a job that handles OOM errors itself, as by skipping a batch or lowering its size.

A dry run has no memory limit, since only the replay applies one. So the job never sees the error.
If the replay fails where the job would catch that, another launch executes the failing steps under
the real limit, and the job does whatever it does.
"""

from __future__ import annotations

import bisect
from typing import NamedTuple

from oomcast.agent.forecast.model.trace import AllocationTrace
from oomcast.agent.forecast.record.spans import Span, SpanRecorder
from oomcast.agent.forecast.replay.rank import Replay
from oomcast.agent.forecast.verify import oom_handlers
from oomcast.agent.virtual_gpu.machine import machine
from oomcast.common.capture.changes import Recovery, Revisit

EARLY = 32  # Up to this step, all before a failure are executed too, so that its cache is exact.
MAX_LAST_FAILURES = 2  # A job that ends in more failures than this has not recovered.


class _Failure(NamedTuple):
    steps_done: int  # in this process
    step: int  # as the job numbers it
    in_training: bool  # and not in set-up, evaluation or saving
    rows: int  # of the micro-batch, or 0 if that is not known
    handler: str | None


class OwnRecovery:
    """Watches for an `except` around large allocations, and records what the job does about one."""

    def __init__(self, recorder: SpanRecorder) -> None:
        self._recorder = recorder
        self._has_handler = False
        self._failures: list[_Failure] = []
        self._rows_before: set[int] = set()  # of the micro-batches before the first failure
        self._rows_after: list[int] = []  # of those after the last: the first, and the largest

    def install(self) -> None:
        recorder, request = self._recorder, self._recorder.request
        if request.revisit.raises_oom:
            machine.enforce_limit(True)
            machine.on_out_of_memory = self._failed
            # Any other span stands for another batch, or makes no allocations of its own.
            recorder.before_span.append(lambda span: machine.enforce_limit(span.replays_as_run))
            recorder.after_span.append(lambda: machine.enforce_limit(True))
            recorder.before_sample.append(self._span_ended)
        else:
            machine.on_crowded = self._look_for_handler

    def revisit(self, replay: Replay) -> Revisit:
        """Return the steps that fail in this replay, if the job may survive them."""
        if replay.first_oom is None or not (self._has_handler or machine.on_out_of_memory):
            return Revisit()
        stats, first = replay.device_stats[replay.first_oom.gpu], replay.first_oom.steps_done
        # A job that lowers its batch meets other steps from then on, so those have to wait.
        so_far = self.record()
        rows = stats.steps() if so_far and so_far.action != "lowers" else ()
        later = [at for at, row in enumerate(rows) if row.peak_allocated > stats.limit]
        earlier = [failure.steps_done for failure in self._failures]
        positions = [done + 1 + bisect.bisect_right(earlier, done) for done in (first, *later)]
        executed = [position + offset for position in positions for offset in (0, 1)]
        executed += range(1, positions[0]) if positions[0] <= EARLY else ()
        checked = [position - 1 for position in positions]
        return Revisit(checked, executed, last_change=positions[0], raises_oom=True)

    def record(self) -> Recovery | None:
        """Return what the job did, if it ran out of memory and trained on."""
        steps = self._recorder.steps
        last = [failure for failure in self._failures if failure.steps_done == steps]
        if len(last) == len(self._failures) or len(last) > MAX_LAST_FAILURES:
            return None
        first, after = self._failures[0], self._rows_after
        recovery = Recovery("skips", sorted({each.step for each in self._failures}), first.handler)
        if not first.in_training:
            recovery.action = "continues"
        elif after and after[0] < first.rows and after[0] not in self._rows_before:
            recovery.action = "lowers" if after[1] < first.rows else "splits"
            recovery.batch_before, recovery.batch_after = first.rows, after[0]
        return recovery

    def _look_for_handler(self) -> None:
        if not self._recorder.request.follows_recovery or self._recorder.screening:
            machine.on_crowded = None
        elif oom_handlers.enclosing_handler():
            self._has_handler, machine.on_crowded = True, None

    def _failed(self) -> None:
        recorder, span = self._recorder, self._recorder.span
        in_training = recorder.activity == "training"
        rows = span.own.signature.size if span and span.own and span.kind == "step" else 0
        # In a loop written by hand, a step that was skipped has still used up its number.
        step = recorder.step_at(recorder.position)
        step += 0 if recorder.tracker.in_trainer else recorder.failures
        self._failures.append(
            _Failure(recorder.steps, step, in_training, rows, oom_handlers.enclosing_handler())
        )
        self._rows_after = []
        recorder.fail()

    def _span_ended(self, span: Span, trace: AllocationTrace) -> None:
        if span.kind == "step" and span.own and not span.failed:
            rows, after = span.own.signature.size, self._rows_after
            if self._failures:
                self._rows_after = [after[0], max(after[1], rows)] if after else [rows, rows]
            else:
                self._rows_before.add(rows)
