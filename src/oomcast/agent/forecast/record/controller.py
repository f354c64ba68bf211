"""Replays the run as it is recorded, and writes the forecast when the job ends or time is up."""

from __future__ import annotations

import atexit
import functools
import gc
import math
import multiprocessing.util
import os
import sys
import time
from collections.abc import Callable, Iterator

from oomcast.agent import patching
from oomcast.agent.forecast.data.batch_order import BatchOrder
from oomcast.agent.forecast.data.other_ranks import MAX_RANKS
from oomcast.agent.forecast.data.prefetch import PrefetchedBatch
from oomcast.agent.forecast.layers.reuse import LayerReuse
from oomcast.agent.forecast.record import owners
from oomcast.agent.forecast.record.expandable import ExpandableTrial
from oomcast.agent.forecast.record.run_length import RunLength
from oomcast.agent.forecast.record.scheduler import MicroBatchScheduler
from oomcast.agent.forecast.record.time_budget import TimeBudget
from oomcast.agent.forecast.replay import margins, shares
from oomcast.agent.forecast.replay.breakdown import Source
from oomcast.agent.forecast.replay.rank import MemoryLimits, Replay
from oomcast.agent.forecast.replay.run_time import run_time
from oomcast.agent.forecast.replay.summary import Summary
from oomcast.agent.forecast.verify.recovery import OwnRecovery
from oomcast.agent.forecast.verify.rest_of_run import RestOfRun
from oomcast.agent.virtual_gpu.machine import machine
from oomcast.agent.virtual_gpu.vllm import engine
from oomcast.common import process
from oomcast.common.capture.changes import Revisit
from oomcast.common.capture.engine import EngineBudget
from oomcast.common.capture.file import Writer
from oomcast.common.capture.job import Note
from oomcast.common.capture.memory import Coverage, Failure, Leak, Usage, WithExpandableSegments
from oomcast.common.catalog.speeds import speed_of
from oomcast.common.messages.text import text

PHASES = ("training", "evaluation", "generation", "saving")
MAX_CHECKS = 8  # of a failure, by executing its batch
MAX_LAG = 256  # steps by which replay may wait for templates
# Replay and the job push each other out of the CPU's cache, so in a long run they take long turns.
TURN_STEPS = 64
TURN_ELEMENTS = 2**23  # in the batches of one turn, which are kept until they have been replayed
PROGRESS_SECONDS = 0.5
MARGIN_SHARE = 0.05  # of the time budget, for replaying each step again with less room


class ReplayController:
    """Owns the replay, and ends the job when its time is up.

    Replay runs alongside the job, so that a batch which is predicted to fail can still be executed
    to check the prediction. If later samples correct a template, replay starts again. At the end it
    replays the other ranks too, and writes the capture's records.
    """

    def __init__(self, scheduler: MicroBatchScheduler, layers: LayerReuse, writer: Writer) -> None:
        self._layers, self._expandable = layers, ExpandableTrial()
        self._scheduler, self._recorder, self._writer = scheduler, scheduler.recorder, writer
        self._budget = TimeBudget(scheduler)
        self._order, self._recovery = BatchOrder(scheduler), OwnRecovery(scheduler.recorder)
        self._rest, self._length = RestOfRun(scheduler), RunLength(scheduler.recorder.tracker)
        self._replay: Replay | None = None
        self._basis = (0, 0)  # the corrections and samples that the replay started from
        self._checked: set[Source] = set()
        self._first_step, self._read_step = 1, 0
        self._reported_at = 0.0
        self._cut_short = self._finished = self._last_check = False
        self._process = process.identity()
        self._inherited = -1  # in a forked process, its parent's progress at the fork

    def install(self) -> None:
        self._recorder.after_step.append(self._after_step)
        self._recorder.tracker.listeners.insert(0, self._length)
        self._recovery.install()
        if self._recorder.request.tries_expandable:
            self._expandable.install()
        atexit.register(self.finish)
        os.register_at_fork(after_in_child=self._forked)

        @patching.wrap(os, "_exit")
        def _(original: Callable[[int], None], code: int) -> None:  # A fork ends this way too.
            self.finish()
            original(code)

        multiprocessing.util.Finalize(None, self.finish, exitpriority=0)

    def _forked(self) -> None:
        self._inherited = self._scheduler.micro_batches + self._recorder.steps

    def out_of_time(self) -> bool:
        """Whether to stop after this step. It first has one more step executed, as a check."""
        if not self._budget.is_spent():
            return False
        checks = self._scheduler.verifier.checks
        if checks.unverified() and not self._last_check:
            self._last_check = True
            checks.call_for(urgent=True)
            return False
        return True

    def check(self) -> None:
        """End the job if it is far over its time budget, as in an endless evaluation."""
        if self._budget.is_far_over():
            if not self._cut_short or self._recorder.activity != "training":
                self._writer.write(
                    Note("guess", text("forecast.overtime", budget=self._budget.seconds))
                )
            self._stop()

    def cut_training_short(self) -> None:
        """End the forecast early, with one more step for the heaviest batch that was read ahead."""
        self._cut_short = True
        self._rest.look()
        self._length.cut_short()
        if coming := self._scheduler.coming():
            self._read_step = self._budget.last_step_read()
            self._foresee(max(coming, key=_heaviest_of_ranks))

    def _foresee(self, own: PrefetchedBatch) -> None:
        """Add the step that has this batch of rank 0's, and the other ranks' beside it."""
        scheduler, schedule, store = self._scheduler, self._recorder.schedule, self._recorder.store
        assert scheduler.current is not None
        batches = [own, *own.peers]
        indices = scheduler.add_to_schedule(own)
        points = [store.point(batch.signature, batch.counts) for batch in batches]
        ahead = (own.number - scheduler.current.number - 1) // max(scheduler.accumulation, 1)
        schedule.foresee(
            indices[0],
            len(batches),
            self._recorder.tracker.steps_done + ahead,
            lambda role: all(store.bounds(role, point) for point in points),
        )

    def _after_step(self) -> None:
        recorder, scheduler = self._recorder, self._scheduler
        if recorder.steps == 1:
            self._first_step = recorder.tracker.steps_done
        if not scheduler.warming and self._is_replay_due():
            self._check_failure(self._catch_up(afresh=False))
            scheduler.recent.clear()
        if time.monotonic() - self._reported_at > PROGRESS_SECONDS:
            self._reported_at = time.monotonic()
            self._writer.write(self._coverage())
        if not recorder.tracker.in_trainer and self.out_of_time():
            self.cut_training_short()
            self._stop()

    def _is_replay_due(self) -> bool:
        """Whether to replay now. It may wait if there will still be time to check a failure."""
        recorder, scheduler = self._recorder, self._scheduler
        if scheduler.selector:
            return recorder.steps % MAX_LAG == 0
        if recorder.steps % TURN_STEPS == 0 or not scheduler.current or scheduler.age < TURN_STEPS:
            return True
        elements = len(scheduler.recent) * scheduler.current.signature.point().elements
        pace = recorder.elapsed / recorder.steps
        ends_soon = (self._length.steps_left() or 0) <= TURN_STEPS
        is_late = recorder.elapsed + TURN_STEPS * pace > self._budget.seconds
        return elements > TURN_ELEMENTS or ends_soon or is_late

    def _stop(self) -> None:
        self._cut_short = True
        self.finish()
        process.exit_now()

    def _catch_up(self, afresh: bool) -> Replay:
        """Replay what has been recorded. With `afresh`, start again if templates have changed."""
        recorder, replay = self._recorder, self._replay
        if replay is not None and (
            afresh or (replay.first_oom and len(self._checked) < MAX_CHECKS)
        ):
            inexact = replay.bounded or replay.unbounded
            learned = recorder.samples_recorded > self._basis[1]
            if recorder.corrections > self._basis[0] or (inexact and learned):
                replay = None
        if replay is None:
            replay = self._replay = self._new_replay(0)
            self._basis = (recorder.corrections, recorder.samples_recorded)
        replay.advance(self._hurry_at() if afresh or recorder.screening else math.inf)
        return replay

    def _hurry_at(self) -> float:
        """The time after which replay leaves out steps that are no heavier than earlier ones."""
        if self._scheduler.leaks.earlier:  # Each step adds to a leak, so none may be left out.
            return math.inf
        return 0 if self._recorder.screening else self._budget.replay_deadline()

    def _new_replay(self, rank: int, limits: MemoryLimits | None = None) -> Replay:
        recorder, request = self._recorder, self._recorder.request
        assert request.gpu_spec is not None
        overhead = request.gpu_spec.overhead_for(recorder.world)
        total = request.gpu_spec.capacity
        limits = limits or MemoryLimits(
            total, total - overhead, request.memory_limit, request.guard
        )
        return Replay(recorder.schedule, recorder.store, recorder.builder, limits, rank)

    def _check_failure(self, replay: Replay) -> None:
        """Have the batch that fails executed in the next step, in case its template is wrong."""
        if (
            replay.first_oom is None
            or replay.first_oom.replayed_step is None
            or len(self._checked) >= MAX_CHECKS
        ):
            return
        span = replay.first_oom.replayed_step.spans[replay.first_oom.span]
        if (
            span.source
            and span.source not in self._checked
            and span.batch in self._scheduler.recent
        ):
            self._checked.add(span.source)
            self._scheduler.demand(span.source[0], self._scheduler.recent[span.batch])

    def finish(self) -> None:
        """Write the forecast. It runs once, however the process ends."""
        recorder = self._recorder
        has_trained = self._inherited != self._scheduler.micro_batches + recorder.steps
        if self._finished or not (has_trained or process.identity() == self._process):
            return
        self._finished = True
        gc.disable()  # The job is over, and what follows makes many objects and no cycles.
        recorder.after_step.clear()
        skipping = recorder.span is not None and recorder.span.ran is None
        recorder.abandon()
        recorder.close_stage()
        if not recorder.builder.allocated:  # It only imported torch, as a launcher does.
            return
        replays = [
            self._catch_up(afresh=True),
            *map(self._new_replay, range(1, recorder.schedule.ranks)),
        ]
        for replay in replays[1:]:
            replay.advance(self._hurry_at())
        records = [record for replay in replays for record in self._records(replay)]
        self._add_margins(replays[0], [record for record in records if isinstance(record, Usage)])
        records += self._with_expandable_segments(replays)
        records += filter(None, [self._layers.record()])
        if speed_of(machine.gpu_spec):
            records += filter(None, [run_time(recorder.schedule, recorder.times)])
        if engine.started:
            failures = [record for record in records if isinstance(record, Failure)]
            records += self._engine_records(engine.started[-1], replays, failures)
        if self._cut_short and self._length.steps_left() is None and not replays[0].first_oom:
            records += [_note_on_leak(record) for record in records if isinstance(record, Leak)]
        if skipping and _has_crashed():
            records.append(Note("guess", text("forecast.imitation_failed")))
        self._writer.write(
            *records, *self._doubts(replays[0]), *self._notes(replays), self._coverage()
        )

    def _doubts(self, replay: Replay) -> Iterator[object]:
        """Yield what changed in the job, and what another launch should look at."""
        verifier, asked = self._scheduler.verifier, self._recorder.request.revisit
        yield from verifier.changes()
        yield from verifier.notes()
        completed = not (self._cut_short or _has_crashed())
        revisit = verifier.revisit(self._scheduler.accumulation, completed)
        if self._layers.failed:  # All else that this launch has found may be a result of that.
            revisit = Revisit(every_layer=True)
        if revisit == Revisit() and not _has_crashed():
            revisit = self._recovery.revisit(replay)
        yield from filter(None, [self._recovery.record(), revisit != Revisit() and revisit])
        if self._cut_short and self._recorder.position <= asked.last_change:
            step = self._recorder.step_at(asked.last_change)
            yield Note("guess", text("forecast.change_not_reached", step=step))

    def _records(self, replay: Replay) -> Iterator[object]:
        leaks, total = self._scheduler.leaks, self._recorder.tracker.total_steps
        suspects = leaks.earlier if replay.first_oom else leaks.suspects
        for device in range(len(replay.device_stats)):
            yield from Summary(replay, device, owners.kind_of).records(suspects, total)

    def _add_margins(self, replay: Replay, usages: list[Usage]) -> None:
        recorder, again = self._recorder, functools.partial(self._new_replay, 0)
        if recorder.builder.uses_streams:
            margins.add_stream_range(again, usages)
        if not recorder.request.guard:  # The guard survives a full cache.
            seconds = (
                math.inf if self._scheduler.leaks.earlier else MARGIN_SHARE * self._budget.seconds
            )
            margins.try_with_less_room(replay, again, usages, time.monotonic() + seconds)

    def _with_expandable_segments(self, plain: list[Replay]) -> Iterator[object]:
        """Yield that fix's forecast, if the whole run is known and would fit with it."""
        is_whole = not (self._cut_short or self._recorder.screening or _has_crashed())
        is_plain = not (engine.started or self._recorder.builder.uses_streams)
        if not (is_whole and is_plain) or self._scheduler.leaks.earlier:
            return
        replays = self._expandable.replays(plain, self._new_replay)
        for replay in replays:
            replay.advance(self._hurry_at(), until_failure=True)
        doubts = (replay.first_oom or replay.skipped or replay.unbounded for replay in replays)
        if replays and not any(doubts):
            records = (record for replay in replays for record in self._records(replay))
            yield WithExpandableSegments([each for each in records if isinstance(each, Usage)])

    def _engine_records(
        self, budget: EngineBudget, replays: list[Replay], failures: list[Failure]
    ) -> Iterator[object]:
        if refusal := shares.refusal(budget, failures):
            yield refusal
        if budget.share_is_set:
            fullest = max(replays, key=lambda each: max(s.needs for s in each.device_stats))
            again = functools.partial(self._new_replay, fullest.rank)
            hurry_at = time.monotonic() + MARGIN_SHARE * self._budget.seconds
            yield shares.share_range(budget, fullest, again, hurry_at)

    def _notes(self, replays: list[Replay]) -> Iterator[Note]:
        recorder = self._recorder
        if self._cut_short:
            words = text("forecast.cut_short", budget=self._budget.seconds, steps=recorder.steps)
            yield Note("assumption", words)
        if recorder.request.guard and recorder.steps > recorder.executed_steps:
            yield Note("assumption", text("forecast.guarded"))
        elif bounded := sum(replay.bounded for replay in replays):
            yield Note("assumption", text("forecast.bounded", count=bounded))
        if not recorder.screening and any(replay.skipped for replay in replays):
            yield Note("assumption", text("forecast.hurried"))
        if recorder.shortened_decoding:
            yield Note("assumption", text("forecast.decoding"))
        if self._scheduler.irregular:
            yield Note("assumption", text("forecast.irregular"))
        if recorder.world > recorder.schedule.ranks and recorder.steps:
            ranks = min(recorder.schedule.ranks, MAX_RANKS)
            yield Note("assumption", text("forecast.ranks", ranks=ranks, world=recorder.world))
        if count := sum(len(replay.unbounded) for replay in replays):
            could_fail = any(replay.could_overflow() for replay in replays)
            words = text("forecast.unbounded", count=count)
            yield Note("guess" if could_fail else "assumption", words)

    def _coverage(self) -> Coverage:
        recorder = self._recorder
        phases = [phase for phase in PHASES if phase in recorder.covered]
        return Coverage(
            recorder.steps,
            self._total_steps(),
            recorder.executed_steps,
            self._first_step,
            phases if recorder.steps else [phase for phase in phases if phase != "training"],
            self._order.known and (machine.order_known or not self._order.shuffles),
            self._finished,
            self._cut_short,
            self._finished and self._replay is not None and self._rest.is_bounded(self._replay),
            self._length.trainings,
            self._read_step,
        )

    def _total_steps(self) -> int | None:
        """The steps of all the job's trainings, with those before a resumed checkpoint."""
        recorder, left = self._recorder, self._length.steps_left()
        if not recorder.steps:
            return recorder.tracker.total_steps
        if left is None and (not self._finished or self._cut_short or _has_crashed()):
            return None
        return self._first_step + recorder.steps - 1 + (left or 0)


def _has_crashed() -> bool:
    """Whether an exception that nothing caught is ending the job."""
    return hasattr(sys, "last_value")


def _heaviest_of_ranks(own: PrefetchedBatch) -> tuple[int, ...]:
    return max(batch.signature.point()[:2] for batch in (own, *own.peers))


def _note_on_leak(leak: Leak) -> Note:
    """Make the note that a loop of unknown length leaks. It makes the verdict unknown."""
    words = text("forecast.endless_leak", growth=leak.bytes_per_step, step=leak.fatal_step)
    return Note("guess", words, leak.tensor.site if leak.tensor else None)
