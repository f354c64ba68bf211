"""One rank's pass over the script, through the allocator and against the card's limit."""

from __future__ import annotations

import time
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from oomcast.agent.forecast.model.signature import NO_BATCH
from oomcast.agent.forecast.model.template_store import Library
from oomcast.agent.forecast.model.trace import Program, Recorder
from oomcast.agent.forecast.replay.breakdown import Played, Scene, Source
from oomcast.agent.forecast.replay.compiled_trace import WIDTH, Sizes, Tape
from oomcast.agent.forecast.replay.executor import Player
from oomcast.agent.forecast.replay.schedule import NO_INDEX, Act, Script, Stage
from oomcast.agent.virtual_gpu import journal
from oomcast.common.allocator import Allocator, OutOfMemory, Settings

NO_LIMIT = 2**60


class Room(NamedTuple):
    total: int  # of the card, which memory fractions refer to
    capacity: int  # what is left of it for PyTorch
    limit: int | None = None
    forgiving: bool = False  # the job met each real failure itself, so replay adds none


class Row(NamedTuple):
    step: int
    peak_allocated: int
    peak_reserved: int
    allocated: int
    reserved: int
    batch: int
    executed: int


@dataclass
class Tally:
    """What one card has been through."""

    limit: int
    peaks: tuple[int, int] = (0, 0)  # allocated and reserved, up to the failure
    needs: tuple[int, int] = (0, 0)
    setup: int = 0
    retries: int = 0
    peak_scene: Scene | None = None
    step_peaks: tuple[int, int] = (0, 0)
    values: array[int] = field(default_factory=lambda: array("q"))

    def rows(self) -> Iterator[Row]:
        width = len(Row._fields)
        return (Row(*self.values[at : at + width]) for at in range(0, len(self.values), width))


@dataclass
class Fall:
    """The first request that was refused."""

    gpu: int
    piece: int
    row: int
    requested: int
    reserved: int
    scene: Scene | None = None
    needs: int = 0


class Replay:
    """At the first failure the limit is lifted, so that the rest shows what the run needs."""

    def __init__(
        self, script: Script, library: Library, recorder: Recorder, room: Room, rank: int = 0
    ) -> None:
        self.script, self.library, self.rank = script, library, rank
        self.tallies: list[Tally] = []
        self.fall: Fall | None = None
        self.streams_keep_up = True
        self.bounded = 0  # pieces for which a heavier batch stood in
        self.unbounded: list[Source] = []  # pieces heavier than any that was executed
        self.skipped = 0
        self._recorder, self._room = recorder, room
        self._allocators: list[Allocator] = []
        self._player = Player(self._allocators, self._call)
        self._settings = Settings()
        self._done, self._version = 0, -1
        self._heaviest: tuple[int, ...] = ()
        self._step_batch = NO_INDEX
        self._tapes: dict[Program, tuple[Tape, Sizes]] = {}

    def advance(self, hurry_at: float = float("inf")) -> None:
        """Past `hurry_at` on the monotonic clock, only steps that set a record are played."""
        self._prepare()
        while self._done < len(self.script):
            stage = self.script[self._done]
            self._done += 1
            batch = self._heaviest_batch(stage)
            if stage.ends_step and batch != NO_INDEX:
                weight = self.script.batches.weight(batch)
                if weight <= self._heaviest and not stage.executed and time.monotonic() > hurry_at:
                    self.skipped += 1
                    continue
                self._heaviest = max(self._heaviest, weight)
            self._play(stage, batch)

    def could_overflow(self) -> bool:
        """Whether a batch heavier than any executed might not fit, were all its cost quadratic."""
        if self.fall or not self.unbounded:
            return False
        ratio = max(self.library.excess(*source) for source in self.unbounded) ** 2
        return any(t.setup + (t.needs[0] - t.setup) * ratio > t.limit for t in self.tallies)

    def _prepare(self) -> None:
        while len(self._allocators) < self._recorder.gpus:
            allocator = Allocator(self._settings, self._room.capacity)
            allocator.streams_keep_up = self.streams_keep_up
            allocator.overdraw = self._room.forgiving
            self._allocators.append(allocator)
            self.tallies.append(Tally(self._room.capacity))
            self._set_fraction(len(self.tallies) - 1, self._settings.per_process_memory_fraction)
            if self.fall:
                self._lift_limits()
        if self._version != self._recorder.version:
            self._version, self._player.caps = self._recorder.version, self._recorder.caps()
            self._player.kept += [[] for _ in self._player.caps[len(self._player.kept) :]]

    def _heaviest_batch(self, stage: Stage) -> int:
        batches = [self._own(act, batch) for act, batch in stage.acts if batch != NO_INDEX]
        return max(batches, key=self.script.batches.weight, default=NO_INDEX)

    def _own(self, act: Act, batch: int) -> int:
        return batch + self.rank if self.rank < act.ranks else batch

    def _play(self, stage: Stage, batch: int) -> None:
        player, pieces = self._player, list[Played]()
        for allocator in self._allocators:
            allocator.reset_peaks()
        for act, index in stage.acts:
            tape, sizes, source = self._resolve(act, index)
            player.load(tape)
            try:
                player.run(sizes)
            except OutOfMemory as error:
                self._fail(tape.code[player.row * WIDTH + 2], len(pieces), error.requested)
                player.run(sizes)
            player.unload()
            own = self._own(act, index)
            pieces.append(Played(tape, player.granted, player.dropped, own, source))
        self._count(stage, pieces, batch)

    def _resolve(self, act: Act, index: int) -> tuple[Tape, Sizes, Source | None]:
        own, table, program = self._own(act, index), self.script.batches, act.program
        if program and (own == index or not self.library.knows(act.role)):
            return self._as_it_ran(program)
        point = NO_BATCH
        if own != NO_INDEX:
            point = self.library.point(table.signature(own), table.counts(own))
        if program and point == self.library.point(table.signature(index), table.counts(index)):
            return self._as_it_ran(program)
        template, sizes, exact = self.library.predict(act.role, point)
        if not exact and self.library.bounds(act.role, point):
            self.bounded += 1
        elif not exact:
            self.unbounded.append((act.role, point))
        if program is None or program.skeleton == template.program.skeleton:
            return template.tape, sizes, (act.role, point)
        # Another rank's batch, in a piece with one-time work that the template lacks.
        resized = program.sized_like(template.program, template.expand(sizes))
        return self._as_it_ran(program)[0], array("q", resized), None

    def _as_it_ran(self, program: Program) -> tuple[Tape, Sizes, None]:
        if program not in self._tapes:
            self._tapes[program] = Tape(program), array("q", program.sizes())
        return *self._tapes[program], None

    def _fail(self, gpu: int, piece: int, requested: int) -> None:
        self._note_peaks()
        self.fall = Fall(gpu, piece, self._player.row, requested, self._allocators[gpu].reserved)
        self._lift_limits()

    def _lift_limits(self) -> None:
        for allocator in self._allocators:
            allocator.capacity = NO_LIMIT
            allocator.set_limit(None)

    def _note_peaks(self) -> None:
        for tally, allocator in zip(self.tallies, self._allocators, strict=True):
            tally.peaks, tally.retries = _higher(tally.peaks, allocator), allocator.retries

    def _count(self, stage: Stage, pieces: list[Played], batch: int) -> None:
        if self.fall is None:
            self._note_peaks()
        elif self.fall.scene is None:
            self.fall.scene = self._scene(stage, pieces, batch, self.fall.gpu)
            self.fall.needs = self._allocators[self.fall.gpu].peak_allocated
        if stage.activity == "training" and batch != NO_INDEX:
            self._step_batch = batch
        for gpu, (tally, allocator) in enumerate(zip(self.tallies, self._allocators, strict=True)):
            if allocator.peak_allocated > tally.needs[0]:
                tally.peak_scene = self._scene(stage, pieces, batch, gpu)
            tally.needs = _higher(tally.needs, allocator)
            if stage.activity == "setup":
                tally.setup = max(tally.setup, allocator.peak_allocated)
            elif stage.activity == "training":
                tally.step_peaks = _higher(tally.step_peaks, allocator)
            if stage.ends_step:
                levels = (*tally.step_peaks, allocator.allocated, allocator.reserved)
                tally.values.extend(
                    (stage.steps_done + 1, *levels, self._step_batch, stage.executed)
                )
                tally.step_peaks = (0, 0)

    def _scene(self, stage: Stage, pieces: list[Played], batch: int, gpu: int) -> Scene:
        alive = [(block.size, origin) for queue in self._player.kept for block, origin in queue]
        reserved = self._allocators[gpu].peak_reserved
        return Scene(stage, self.script.batches, batch, pieces, alive, reserved)

    def _call(self, code: int, detail: Any) -> None:
        if code == journal.SET_FRACTION and detail[0] < len(self._allocators):
            self._set_fraction(*detail)
        elif code == journal.CONFIGURE:
            self._settings = Settings.parse(detail)
        for gpu, allocator in enumerate(self._allocators):
            if code == journal.EMPTY_CACHE:
                allocator.empty_cache()
            elif code == journal.SYNCHRONIZE:
                allocator.synchronize(detail or 0)
            elif code == journal.CONFIGURE:
                allocator.configure(self._settings)
                if (fraction := self._settings.per_process_memory_fraction) < 1:
                    self._set_fraction(gpu, fraction)

    def _set_fraction(self, gpu: int, fraction: float) -> None:
        limits = (self._room.limit, int(fraction * self._room.total) if fraction < 1 else None)
        limit = min((limit for limit in limits if limit is not None), default=None)
        if self.fall is None:
            self._allocators[gpu].set_limit(limit)
            self.tallies[gpu].limit = min(self._room.capacity, NO_LIMIT if limit is None else limit)


def _higher(peaks: tuple[int, int], allocator: Allocator) -> tuple[int, int]:
    return max(peaks[0], allocator.peak_allocated), max(peaks[1], allocator.peak_reserved)
