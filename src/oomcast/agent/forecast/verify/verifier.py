"""Holds `Verifier`, through which the recording of a dry run uses this package."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from oomcast.agent.forecast.data.prefetch import PrefetchedBatch, Prefetcher
from oomcast.agent.forecast.record.serials import serial_of
from oomcast.agent.forecast.record.spans import Span, SpanRecorder
from oomcast.agent.forecast.verify.change_log import ChangeLog
from oomcast.agent.forecast.verify.checks import Checks
from oomcast.agent.forecast.verify.counters import Counters
from oomcast.agent.forecast.verify.odd_steps import OddSteps
from oomcast.agent.forecast.verify.signs import KeptTensors, TrainableWeights
from oomcast.agent.observe.batches import BatchInfo
from oomcast.common import debug
from oomcast.common.capture.changes import Change, Revisit
from oomcast.common.capture.job import Note
from oomcast.common.messages.text import text
from oomcast.common.terms import ChangeKind


class Verifier:
    """Is told what the job is about to do. In the end it says what changed, and what is unsure."""

    def __init__(self, recorder: SpanRecorder) -> None:
        self.log = ChangeLog(recorder)
        self.checks = Checks(recorder, self.log)
        self.trainable, self.counters = TrainableWeights(), Counters()
        self.unlearned: list[int] = []  # positions whose batch no template came to cover
        self._recorder = recorder
        self._odd_steps = OddSteps(recorder, self.log, self.checks)
        self._kept = KeptTensors(recorder, self.log)
        self._odd_steps.install()
        self._epoch: Prefetcher | None = None
        self._optimizers: set[int] = set()  # those that have stepped
        self._new_optimizer = self._data_changes = False
        self._data_round = 0  # the last round of checks in which the data was checked
        self._fresh = True  # No step of this regime has ended, so it may still change freely.
        self._last_executed = 0  # the last position at which a micro-batch was executed
        recorder.on_relearn.append(self._regime_began)
        recorder.after_step.append(self._step_ended)

    def micro_batch_begins(
        self, own: BatchInfo, slot: int, accumulation: int, warming: bool
    ) -> None:
        """Look for signs of a change, and call for a check at either end of an epoch."""
        if slot == 0:
            self.log.step_begins()
        if self.trainable.changed(learning=warming):
            self._noticed("trainable")
        if self._new_optimizer:
            self._noticed("optimizer")
        fetched = self._recorder.tracker.batches
        batch = fetched[-1] if fetched and not isinstance(own, PrefetchedBatch) else own
        if isinstance(batch, PrefetchedBatch) and batch.prefetcher and self._recorder.has_time:
            if self._epoch is not batch.prefetcher:
                self._epoch = batch.prefetcher
                self.checks.call_for()
            length = batch.prefetcher.length
            if slot == 0 and length is not None and length - batch.number <= max(accumulation, 1):
                self.checks.call_for(urgent=True)  # It may be the run's last step.
        if self._data_round < self.checks.round and isinstance(own, PrefetchedBatch):
            self._data_round = self.checks.round
            self._check_data(own)

    def _check_data(self, own: PrefetchedBatch) -> None:
        """Find out whether the batches that were read ahead are still those the job would get."""
        tracker = self._recorder.tracker
        trainer = tracker.trainer if tracker.in_trainer else None
        if own.prefetcher and not self._data_changes and (trainer is None or trainer.has_own_code):
            with debug.catching("loading a batch again, to check it"), self._recorder.aside():
                self._data_changes = own.prefetcher.is_outdated(own)

    def prepare(self, span: Span, is_check: bool) -> None:
        """Say how a span that is about to begin is to be used."""
        span.is_check = is_check
        if span.kind == "step" and span.ran is not None:
            self._last_executed = self._recorder.position
        if is_check:
            # Under the guard nothing is compared, so the latest execution is the one that counts.
            span.is_sample = self._recorder.request.guard
        elif self.log.must_execute:
            span.is_sample, span.is_comparable = False, self.log.in_window

    def optimizer_changed(self) -> None:
        """Note that an optimizer was created, or was given further weights."""
        self._new_optimizer = True

    def optimizer_steps(self, optimizer: torch.optim.Optimizer) -> None:
        """Note that an optimizer is about to step. In its first step it allocates its state."""
        is_new = serial_of(optimizer) not in self._optimizers
        self._optimizers.add(serial_of(optimizer))
        if is_new and self._recorder.span is None:
            self._noticed("optimizer")

    def changes(self) -> list[Change]:
        return [*self.log.changes(), *self._odd_steps.changes()]

    def revisit(self, accumulation: int, completed: bool) -> Revisit:
        """Return what is still in doubt. `completed` says that the job ran to its own end."""
        revisit = self.log.revisit(accumulation)
        revisit.data_changes = self._data_changes
        if not (self._recorder.request.guard or self.log.irregular):
            revisit = revisit.merged(self._odd_steps.revisit())
            before = [position - 1 for position in self.unlearned]
            revisit = revisit.merged(Revisit(checked=before, executed=self.unlearned))
        if completed:  # Nothing told which step would be the last, so it was not checked.
            tails = [position for last in self.checks.unverified() for position in (last - 1, last)]
            revisit = revisit.merged(Revisit(checked=tails))
        return revisit

    def notes(self) -> Iterator[Note]:
        if self.counters.found and self._recorder.may_skip:
            yield Note("assumption", text("forecast.counter", name=self.counters.found))
        if self._recorder.request.revisit.data_changes:
            yield Note("finding", text("forecast.data_changes"))
        if count := self._odd_steps.left_out:
            yield Note("assumption", text("forecast.odd_steps", count=count))

    def _noticed(self, kind: ChangeKind) -> None:
        """Start new templates for a change that is seen before the span that it affects.

        That is exact if the step before was executed, so that the tensors it left are real.
        """
        self._new_optimizer = False
        position = self._recorder.position
        if not self._fresh:
            settled = self._last_executed >= position - 1 and self.log.last_predicted < position
            self.log.found(kind, position - 1, settled)

    def _regime_began(self) -> None:
        self._fresh = True

    def _step_ended(self) -> None:
        self._fresh = False
