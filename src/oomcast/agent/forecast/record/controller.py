"""Keeps replay in step with the job, and writes the forecast when the job ends or time is up."""

from __future__ import annotations

import atexit
import math
import multiprocessing.util
import os
import sys
import time
from collections.abc import Iterator
from typing import Any

from oomcast.agent import patching
from oomcast.agent.forecast.record import owners
from oomcast.agent.forecast.record.batch_order import Order
from oomcast.agent.forecast.record.other_ranks import MOST_RANKS
from oomcast.agent.forecast.record.scheduler import Pilot
from oomcast.agent.forecast.replay.breakdown import Source
from oomcast.agent.forecast.replay.rank import NO_LIMIT, Replay, Room
from oomcast.agent.forecast.replay.summary import Summary
from oomcast.agent.virtual_gpu.machine import machine
from oomcast.common.capture.file import Writer
from oomcast.common.capture.job import Note
from oomcast.common.capture.memory import Coverage, Leak, Usage
from oomcast.common.messages.text import text

PHASES = ("training", "evaluation", "generation", "saving")
FEWEST_STEPS = 3  # that are forecast whatever the time budget
OVERTIME = 120.0  # seconds, beyond twice the budget, for what cannot be left half done
MOST_CHECKS = 8  # of a failure, by executing its batch
LONGEST_LAG = 256  # steps by which replay may wait for templates
IDLE_SECONDS = 20.0  # between calls of a model, outside training
PROGRESS_SECONDS = 0.5


class Ending:
    def __init__(self, pilot: Pilot, writer: Writer) -> None:
        self._pilot, self._session, self._writer = pilot, pilot.session, writer
        self._budget = pilot.session.request.time_budget
        self._order = Order(pilot)
        self._replay: Replay | None = None
        self._basis = (0, 0)  # the corrections and lessons that the replay started from
        self._checked: set[Source] = set()
        self._first_step = 1
        self._told, self._checked_at = 0.0, time.monotonic()
        self._cut_short = self._finished = False
        self._inherited = -1  # in a forked process, the pieces that its parent had learned

    def install(self) -> None:
        self._session.after_step.append(self._after_step)
        atexit.register(self.finish)
        os.register_at_fork(after_in_child=self._forked)

        @patching.wrap(os, "_exit")
        def _(original: Any, code: int) -> None:  # which is also how a forked process ends
            self.finish()
            original(code)

        multiprocessing.util.Finalize(None, self.finish, exitpriority=0)

    def _forked(self) -> None:
        self._inherited = self._pilot.passes + self._session.steps

    def out_of_time(self) -> bool:
        return self._session.elapsed > self._budget and self._pilot.step >= FEWEST_STEPS

    def check(self) -> None:
        """Evaluation or generation that goes on and on must not hold the answer back for ever."""
        earlier, self._checked_at = self._checked_at, time.monotonic()
        if not self._pilot.passes and self._checked_at - earlier > IDLE_SECONDS:
            self._session.began += self._checked_at - earlier  # such as tokenizing, or a download
        if self._session.elapsed > 2 * self._budget + OVERTIME:
            if not self._cut_short or self._session.activity != "training":
                self._writer.write(Note("guess", text("forecast.overtime", budget=self._budget)))
            self._stop()

    def cut_training_short(self) -> None:
        """The heaviest batch that was read ahead still gets its step."""
        self._cut_short, pilot = True, self._pilot
        coming = pilot.coming()
        if coming and pilot.current:
            worst = max(coming, key=lambda held: held.signature.point()[:2])
            table = self._session.script.batches
            index = table.add(worst.signature, worst.counts, worst.longest_first())
            ahead = (worst.number - pilot.current.number - 1) // max(pilot.accumulation, 1)
            self._session.script.foresee(index, self._session.tracker.steps_done + ahead)

    def _after_step(self) -> None:
        session, pilot = self._session, self._pilot
        if session.steps == 1:
            self._first_step = session.tracker.steps_done
        if not pilot.warming and (not pilot.planner or session.steps % LONGEST_LAG == 0):
            self._check_failure(self._catch_up(afresh=False))
            pilot.recent.clear()
        if time.monotonic() - self._told > PROGRESS_SECONDS:
            self._told = time.monotonic()
            self._writer.write(self._coverage())
        if not session.tracker.in_trainer and self.out_of_time():
            self.cut_training_short()
            self._stop()

    def _stop(self) -> None:
        self._cut_short = True
        self.finish()
        atexit._run_exitfuncs()
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(0)

    def _catch_up(self, afresh: bool) -> Replay:
        session, replay = self._session, self._replay
        if replay is not None and (afresh or (replay.fall and len(self._checked) < MOST_CHECKS)):
            inexact = replay.bounded or replay.unbounded
            learned = session.lessons > self._basis[1]
            if session.corrections > self._basis[0] or (inexact and learned):
                replay = None
        if replay is None:
            replay = self._replay = self._new_replay(0)
            self._basis = (session.corrections, session.lessons)
        replay.advance(self._hurry_at() if afresh or session.screening else math.inf)
        return replay

    def _hurry_at(self) -> float:
        if self._pilot.leaks.earlier:  # each step adds to it
            return math.inf
        return 0 if self._session.screening else self._session.began + 1.5 * self._budget

    def _new_replay(self, rank: int, unlimited: bool = False) -> Replay:
        session, request = self._session, self._session.request
        assert request.card is not None
        overhead = request.card.distributed_overhead if session.world > 1 else request.card.overhead
        total = request.card.capacity
        room = Room(total, total - overhead, request.memory_limit, request.guard)
        room = Room(NO_LIMIT, NO_LIMIT) if unlimited else room
        return Replay(session.script, session.library, session.recorder, room, rank)

    def _check_failure(self, replay: Replay) -> None:
        """The batch that fails is executed in the next step, in case its template is wrong."""
        if replay.fall is None or replay.fall.scene is None or len(self._checked) >= MOST_CHECKS:
            return
        piece = replay.fall.scene.pieces[replay.fall.piece]
        if piece.source and piece.source not in self._checked and piece.batch in self._pilot.recent:
            self._checked.add(piece.source)
            self._pilot.planner.demand(piece.source[0], self._pilot.recent[piece.batch])

    def finish(self) -> None:
        session = self._session
        if self._finished or self._inherited == self._pilot.passes + session.steps:
            return
        self._finished = True
        session.after_step.clear()
        imitating = session.piece is not None and session.piece.ran is None
        session.abandon()
        session.close_stage()
        if not session.recorder.allocated:  # a launcher, or a helper that only imported torch
            return
        replays = [
            self._catch_up(afresh=True),
            *map(self._new_replay, range(1, session.script.ranks)),
        ]
        for replay in replays[1:]:
            replay.advance(self._hurry_at())
        records = [record for replay in replays for record in self._records(replay)]
        self._add_range([record for record in records if isinstance(record, Usage)], replays[0])
        if self._cut_short and not session.tracker.total_steps and not replays[0].fall:
            records += [_endless(record) for record in records if isinstance(record, Leak)]
        if imitating and hasattr(sys, "last_value"):
            records.append(Note("guess", text("forecast.imitation_failed")))
        self._writer.write(*records, *self._notes(replays), self._coverage())

    def _records(self, replay: Replay) -> Iterator[object]:
        leaks, total = self._pilot.leaks, self._session.tracker.total_steps
        suspects = leaks.earlier if replay.fall else leaks.suspects
        for card in range(len(replay.tallies)):
            yield from Summary(replay, card, owners.kind_of).records(suspects, total)

    def _add_range(self, usages: list[Usage], prompt: Replay) -> None:
        """The least is with streams that keep up; the most, with streams that always lag."""
        if self._session.recorder.uses_streams:
            lagging = self._new_replay(0, unlimited=True)
            lagging.streams_keep_up = False
            lagging.advance(0)
            for usage, tally in zip(usages, lagging.tallies, strict=False):
                usage.reserved_range = sorted([usage.peak_reserved, tally.needs[1]])

    def _notes(self, replays: list[Replay]) -> Iterator[Note]:
        session = self._session
        if self._cut_short:
            words = text("forecast.cut_short", budget=self._budget, steps=session.steps)
            yield Note("assumption", words)
        if session.request.guard and session.steps > session.executed_steps:
            yield Note("assumption", text("forecast.guarded"))
        elif bounded := sum(replay.bounded for replay in replays):
            yield Note("assumption", text("forecast.bounded", count=bounded))
        if not session.screening and any(replay.skipped for replay in replays):
            yield Note("assumption", text("forecast.hurried"))
        if session.hurried_decoding:
            yield Note("assumption", text("forecast.decoding"))
        if self._pilot.irregular:
            yield Note("assumption", text("forecast.irregular"))
        if session.world > session.script.ranks and session.steps:
            ranks = min(session.script.ranks, MOST_RANKS)
            yield Note("assumption", text("forecast.ranks", ranks=ranks, world=session.world))
        if count := sum(len(replay.unbounded) for replay in replays):
            kind = "guess" if any(replay.could_overflow() for replay in replays) else "assumption"
            yield Note(kind, text("forecast.unbounded", count=count))

    def _coverage(self) -> Coverage:
        session = self._session
        total = session.tracker.total_steps
        if self._finished and not (total or self._cut_short or hasattr(sys, "last_value")):
            total = self._first_step + session.steps - 1 if session.steps else None
        phases = [phase for phase in PHASES if phase in session.covered]
        return Coverage(
            session.steps,
            total,
            session.executed_steps,
            self._first_step,
            phases if session.steps else [phase for phase in phases if phase != "training"],
            self._order.known and (machine.order_known or not self._order.shuffles),
            self._finished,
            self._cut_short,
        )


def _endless(leak: Leak) -> Note:
    words = text("forecast.endless_leak", growth=leak.bytes_per_step, step=leak.fatal_step)
    return Note("guess", words, leak.tensor.site if leak.tensor else None)
