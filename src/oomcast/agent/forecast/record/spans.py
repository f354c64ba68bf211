"""Cuts the journal into spans and stages, and learns from the spans that were executed."""

from __future__ import annotations

import collections
import contextlib
import math
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch

from oomcast.agent.forecast.model.signature import Signature
from oomcast.agent.forecast.model.template_store import Role, TemplateStore
from oomcast.agent.forecast.model.trace import AllocationTrace, TraceBuilder
from oomcast.agent.forecast.replay.schedule import ACTIVITIES, NO_INDEX, Entry, Schedule
from oomcast.agent.observe.batches import BatchInfo
from oomcast.agent.observe.steps import Listener, Tracker
from oomcast.agent.virtual_gpu.journal import FREE, Allocation, Journal
from oomcast.common.capture.request import Request

NOTHING = BatchInfo(Signature(), [], [], ())
LEARNING_SHARE = 0.5  # of the time budget, after which only the heaviest batches are executed


@dataclass(eq=False)
class Span:
    """A stretch of the job that a template could stand in for."""

    role: Role
    ran: BatchInfo | None  # what is executed in it, if anything
    batch: int = NO_INDEX  # what the real run would have here
    ranks: int = 1
    kept: bool = False  # the script gets this very execution, and not the template
    sample: bool = True  # it has no one-time work, so templates may learn from it
    adopted: dict[Allocation, int] = field(default_factory=dict)
    on_recorded: list[Callable[[AllocationTrace], None]] = field(default_factory=list)


class SpanRecorder(Listener):
    def __init__(self, request: Request, journal: Journal, tracker: Tracker) -> None:
        self.request, self.journal, self.tracker = request, journal, tracker
        self.builder, self.store, self.schedule = TraceBuilder(), TemplateStore(), Schedule()
        self.span: Span | None = None
        self.activity = "setup"
        self.steps = self.executed_steps = 0
        self.samples_recorded = 0  # spans learned from
        self.corrections = 0  # samples that overturned what had been taken as known
        self.disagreements = collections.Counter[Role]()  # the same batch, and another span
        self.skipped_randomness = False  # a skipped call would have drawn from the host's
        self.hurried_decoding = False
        self.covered: set[str] = set()
        self.after_step: list[Callable[[], None]] = []
        self.began = math.inf
        self._random: set[Role] = set()
        self._learning = 0.0
        self._before = (0.0, 0, torch.empty(0))
        self._steps_done = 0
        self._step_due = self._executed = False

    @property
    def may_skip(self) -> bool:
        return not (self.request.every_step or self.request.compute)

    @property
    def screening(self) -> bool:
        """The guard adapts to each batch, so no template holds under it."""
        return self.request.screen or self.request.guard

    @property
    def thorough(self) -> bool:
        return not self.screening and self._learning < LEARNING_SHARE * self.request.time_budget

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.began

    @property
    def world(self) -> int:
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            return int(torch.distributed.get_world_size())
        return int(os.environ.get("WORLD_SIZE") or 1)

    def phase_changed(self, phase: str) -> None:
        self.journal.phase = phase
        if self.span is None:
            self.settle()

    def training_began(self, trainer: object) -> None:
        self.close_stage()
        self._steps_done = self.tracker.steps_done

    def step_ended(self, step: int, batches: list[BatchInfo]) -> None:
        self._step_due = True
        if self.span is None:
            self.settle()

    def begin(self, span: Span) -> None:
        self.cut()
        self.span = span
        self.began = min(self.began, time.monotonic())
        if span.ran is not None:
            counter = self.journal.shapes_from_values
            self._before = (time.monotonic(), counter, torch.get_rng_state())

    def end(self) -> None:
        span, self.span = self.span, None
        assert span is not None
        trace = self.builder.record(self.journal.drain(), True, span.adopted)
        for callback in span.on_recorded:
            callback(trace)
        if span.ran is None:
            self.skipped_randomness |= span.role in self._random
        else:
            trace = self.builder.interned(trace)
            self._executed |= span.ran is not NOTHING
            self._add_sample(span, span.ran, trace)
        if not self._step_due:  # a call's own first module may be what shows a new activity
            self._follow_activity()
        self.schedule.add(Entry(trace if span.kept else None, span.role, span.ranks), span.batch)
        self.settle()

    def abandon(self) -> None:
        """The span has turned out to be something else, so it stays just as it ran."""
        self.span = None
        self.cut()
        self.settle()

    @contextlib.contextmanager
    def within(self, span: Span) -> Iterator[None]:
        self.begin(span)
        try:
            yield
        except BaseException:
            self.abandon()
            raise
        self.end()

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """What is allocated here is ours, and no part of the job."""
        start = len(self.journal.events)
        try:
            yield
        finally:
            events = self.journal.events
            events[start:] = [event for event in events[start:] if event[0] == FREE]

    def cut(self) -> None:
        if events := self.journal.drain():
            self.schedule.add(Entry(self.builder.interned(self.builder.record(events))))

    def close_stage(self, ends_step: bool = False) -> None:
        self.cut()
        activity = "training" if ends_step else self.activity
        self.schedule.close(activity, self._steps_done, ends_step, self._executed)

    def settle(self) -> None:
        """Act on what happened while a span was open."""
        if self._step_due:
            self._step_due = False
            self.close_stage(ends_step=True)
            self._steps_done = self.tracker.steps_done
            self.began = min(self.began, time.monotonic())
            self.steps += 1
            self.executed_steps += self._executed
            self._executed = False
            for callback in self.after_step:
                callback()
        self._follow_activity()

    def _follow_activity(self) -> None:
        activity = self.journal.phase if self.journal.phase in ACTIVITIES else "training"
        if activity != self.activity:
            self.close_stage()
            self.activity = activity
            self.covered.add("saving" if activity == "checkpoint" else activity)

    def _add_sample(self, span: Span, ran: BatchInfo, trace: AllocationTrace) -> None:
        store, (began, counter, state) = self.store, self._before
        self._learning += time.monotonic() - began
        if not span.sample:
            return
        if not torch.equal(state, torch.get_rng_state()):
            self._random.add(span.role)
        by_values, point = store.by_values, store.point(ran.signature, ran.counts)
        if self.journal.shapes_from_values > counter and ran.counts:
            store.use_values()
        surprise = store.covers(span.role, point) and store.contradicts(span.role, point, trace)
        again = store.executed(span.role, point) is not None
        store.add_sample(span.role, ran.signature, ran.counts, trace)
        self.samples_recorded += 1
        self.corrections += surprise or by_values != store.by_values
        self.disagreements[span.role] += surprise and again and by_values == store.by_values
