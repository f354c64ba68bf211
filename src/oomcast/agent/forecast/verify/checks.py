"""Executes steps that could be skipped, to find out whether their templates still hold."""

from __future__ import annotations

import collections
from collections.abc import Hashable
from dataclasses import dataclass, field

from oomcast.agent.forecast.data.prefetch import PrefetchedBatch
from oomcast.agent.forecast.model.signature import Point, Signature
from oomcast.agent.forecast.model.template_store import Role
from oomcast.agent.forecast.model.trace import AllocationTrace
from oomcast.agent.forecast.record.spans import Span, SpanRecorder
from oomcast.agent.forecast.verify.change_log import ChangeLog, Finding
from oomcast.agent.forecast.verify.footprint import Footprint, new_site
from oomcast.agent.observe.batches import BatchInfo
from oomcast.common.terms import ChangeKind

SPREAD = 4  # checks over a run of known length, besides those at the ends of its epochs
MIN_INTERVAL = 20  # steps between two of those


@dataclass
class _RoleState:
    """What is known of one role's templates."""

    round: int  # the last round of checks in which it was executed
    agreed: int = 0  # the last position at which they were seen to hold
    predicted: int = 0  # the last position at which they were relied on
    # The batch that a check executes. It is a sample from before the last check, so it shows how
    # the job used to be, and it is the heaviest such sample, in which a change shows best.
    reference: PrefetchedBatch | None = None
    heaviest: PrefetchedBatch | None = None
    samples: set[tuple[Signature, tuple[int, ...]]] = field(default_factory=set)
    # Without a reference, a check can only execute the job's own batch, which tests one template.
    # So each of them, and the heaviest sample, has the round and position at which it last held.
    held: dict[Hashable, tuple[int, int]] = field(default_factory=dict)
    heaviest_point: Point | None = None


class Checks:
    """Decides when a role is due for a check, and compares each executed span with its template.

    Checks come in rounds, and in a round each role is executed once, when it next comes up. There
    is a round at even intervals, at both ends of each epoch, and in the run's last step. An urgent
    round goes before the batches that the templates still have to learn from.
    """

    def __init__(self, recorder: SpanRecorder, log: ChangeLog) -> None:
        self.round = self.urgent_round = 0
        self.insisted_round = 0  # the last that also executes a trainer's evaluation again
        self.last_repeat = 0  # the last position at which a whole evaluation was skipped
        self._recorder, self._log = recorder, log
        self._roles: dict[Role, _RoleState] = {}
        self._agreed = collections.Counter[int]()  # the last such position, by regime
        self._predicted = collections.Counter[int]()
        # For each role that has just disagreed, its old role: the job may change straight back.
        self._doubted: dict[Hashable, tuple[Role, Finding]] = {}
        recorder.before_sample.append(self._span_ended)
        recorder.after_step.append(self._plan_step)

    def call_for(self, urgent: bool = False) -> None:
        """Begin a round."""
        self.round += 1
        if urgent:
            self.urgent_round = self.round

    def due(self, role: Role, urgent: bool = False) -> bool:
        """Whether this role has templates, and has not been executed in this round."""
        state = self._roles.get(role)
        return state is not None and state.round < (self.urgent_round if urgent else self.round)

    def is_stale(self, role: Role, own: BatchInfo) -> bool:
        """Whether this batch would be predicted from samples that no check of this round tests."""
        state = self._roles.get(role)
        if state is None or state.reference is not None:
            return False
        return state.held.get(self._source(role, own, state), (self.round, 0))[0] < self.round

    def _source(self, role: Role, batch: BatchInfo, state: _RoleState) -> Hashable:
        point = self._point(batch)
        if point == state.heaviest_point:
            return point
        return self._recorder.store.predict(role, point).template.trace.skeleton

    @property
    def asked_for(self) -> bool:
        """Whether an earlier launch asked for this very step to be checked."""
        return self._recorder.position in self._recorder.request.revisit.checked

    def batch_for(self, role: Role, own: BatchInfo) -> BatchInfo:
        """Return the batch that a check of this role executes, where the job has `own`."""
        reference = self._roles[role].reference
        if reference is None or not isinstance(own, PrefetchedBatch):
            return own
        return own if self._point(own) == self._point(reference) else reference

    def unverified(self) -> list[int]:
        """Return the last predicted position of each regime in which no check came after it."""
        return [at for regime, at in self._predicted.items() if at > self._agreed[regime]]

    def _plan_step(self) -> None:
        tracker, position = self._recorder.tracker, self._recorder.position
        total = tracker.total_steps if tracker.in_trainer else None
        if self.asked_for or self._log.in_window or (total and tracker.steps_done + 1 >= total):
            self.call_for(urgent=True)
            self.insisted_round = self.round
        elif total:
            if position % max(total // SPREAD, MIN_INTERVAL) == 0:
                self.call_for()
        elif position >= MIN_INTERVAL and str(position).rstrip("0") in ("1", "2", "5"):
            self.call_for()  # The run may be of any length: 20, 50, 100, 200, and so on.

    def _span_ended(self, span: Span, trace: AllocationTrace) -> None:
        position, ran = self._recorder.position, span.ran
        state = self._roles.get(span.role)
        if ran is not None and span.is_comparable:
            if state is None and span.is_sample:
                state = self._roles[span.role] = _RoleState(self.round)
                self._agree(span, state)
            elif state is not None and not self._holds(span, ran, trace, state):
                return
            if state is not None and span.is_sample:
                self._add_sample(span, ran, trace, state)
        if state is not None and not (span.replays_as_run or span.in_warm_up):
            state.predicted = position
            if span.kind == "step":
                self._predicted[span.regime] = self._log.last_predicted = position

    def _holds(self, span: Span, ran: BatchInfo, trace: AllocationTrace, state: _RoleState) -> bool:
        """Compare an executed span with its template, if it can be, and act on a disagreement."""
        recorder, point = self._recorder, self._point(ran)
        source = self._source(span.role, ran, state) if state.reference is None else None
        after = min(state.agreed, state.held.get(source, (0, state.agreed))[1])
        if span.is_check:
            state.round, state.held[source] = self.round, (self.round, after)
        exact = recorder.store.covers(span.role, point)
        if span.is_sample and not span.is_check:
            # A new batch that surprises a template corrects it. Only a repeated one is a test.
            comparable = (ran.signature, ran.counts) in state.samples
        else:
            comparable = exact or (span.is_check and recorder.store.bounds(span.role, point))
        if not comparable or self._log.irregular:
            return True
        actual, (expected, template) = (
            Footprint.of(trace, trace.sizes()),
            self._expect(span.role, ran),
        )
        differs = actual.differs_from(expected) if exact else actual.exceeds(expected)
        if not differs or recorder.request.guard:  # The guard adapts, and fails for real.
            state.round, state.held[source] = self.round, (self.round, recorder.position)
            self._agree(span, state)
            state.reference = state.heaviest or state.reference
            return True
        self._disagree(span, state, after, actual, expected, new_site(trace, template))
        return False

    def _disagree(
        self,
        span: Span,
        state: _RoleState,
        after: int,
        actual: Footprint,
        expected: Footprint,
        site: str | None,
    ) -> None:
        """Log a change that came `after` that position, and keep this span out of the templates."""
        predicted = max(state.predicted, self.last_repeat if span.kind == "inference" else 0)
        settled = predicted <= after and (span.replays_as_run or span.ran is span.own)
        span.replays_as_run, span.is_sample = True, False
        if span.kind == "step":
            self._agreed[span.regime] = self._recorder.position  # What is left to do is the log's.
        keeps = actual.only_keeps_more(expected) or actual.peak == expected.peak
        growth = actual.kept - expected.kept if keeps else actual.peak - expected.peak
        kind: ChangeKind = "kept" if keeps and growth > 0 and span.kind == "step" else span.kind
        finding = self._log.found(kind, after, settled, growth, site)
        self._doubted[span.role[1:]] = (span.role, finding)

    def _agree(self, span: Span, state: _RoleState) -> None:
        state.agreed = self._recorder.position
        if span.kind == "step":
            self._agreed[span.regime] = state.agreed

    def _add_sample(
        self, span: Span, ran: BatchInfo, trace: AllocationTrace, state: _RoleState
    ) -> None:
        state.samples.add((ran.signature, ran.counts))
        if trace.skeleton not in state.held:  # Other code has run, as it would after a change.
            state.held = {source: (-1, at) for source, (_, at) in state.held.items()}
        now, point = (self.round, self._recorder.position), self._point(ran)
        state.held[trace.skeleton] = now
        if state.heaviest_point is None or point.sort_key > state.heaviest_point.sort_key:
            state.heaviest_point, state.held[point] = point, now
        if isinstance(ran, PrefetchedBatch):
            state.reference = state.reference or ran
            state.heaviest = max(state.heaviest or ran, ran, key=lambda b: self._point(b).sort_key)
        old_role, finding = self._doubted.get(span.role[1:], (None, None))
        if old_role and finding and self._recorder.store.covers(old_role, self._point(ran)):
            del self._doubted[span.role[1:]]
            if not Footprint.of(trace, trace.sizes()).differs_from(self._expect(old_role, ran)[0]):
                # It differs now and then, with no sign to tell in which steps.
                self._log.give_up(finding)

    def _expect(self, role: Role, batch: BatchInfo) -> tuple[Footprint, AllocationTrace]:
        template, sizes, _ = self._recorder.store.predict(role, self._point(batch))
        return Footprint.of(template.trace, template.expand(sizes)), template.trace

    def _point(self, batch: BatchInfo) -> Point:
        return self._recorder.store.point(batch.signature, batch.counts)
