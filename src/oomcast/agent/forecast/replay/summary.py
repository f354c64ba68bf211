"""From a finished replay to the records of a capture."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

from oomcast.agent.forecast.replay.breakdown import KindOf, Scene, Study
from oomcast.agent.forecast.replay.rank import Replay, Row
from oomcast.agent.forecast.replay.schedule import NO_INDEX
from oomcast.common.capture.memory import Failure, Leak, Step, TensorInfo, Timeline, Usage

MOST_STEP_RECORDS = 10_000  # for all ranks together; past that, a sample and those that stand out
SLIGHT_LEAK = 2**16  # bytes a step
Record = Step | Failure | Usage | Leak | Timeline


class Suspect(NamedTuple):
    """Something that executed steps kept adding to."""

    gpu: int
    tensor: TensorInfo
    holder: str | None


class Summary:
    """One card of one rank."""

    def __init__(self, replay: Replay, card: int, kind_of: KindOf) -> None:
        self._replay, self._card, self._kind_of = replay, card, kind_of
        self._tally = replay.tallies[card]
        self._rows = list(self._tally.rows())
        self._fall = replay.fall if replay.fall and replay.fall.gpu == card else None
        self.gpu = replay.rank * len(replay.tallies) + card

    def records(self, suspects: list[Suspect], total_steps: int | None) -> Iterator[Record]:
        usage = self._usage()
        suspect = next((each for each in suspects if each.gpu == self._card), None)
        leak = self._leak(suspect) if suspect else None
        yield from self._steps()
        yield from filter(None, [leak, self._failure() or self._foreseen(leak, usage, total_steps)])
        if scene := self._fall.scene if self._fall else self._tally.peak_scene:
            yield self._study(scene).timeline(self.gpu)
        yield usage

    def _study(self, scene: Scene) -> Study:
        return Study(scene, self._card, self._replay.library, self._kind_of)

    def _usage(self) -> Usage:
        tally, table = self._tally, self._replay.script.batches
        lengths = [table.signature(r.batch).length for r in self._rows if r.batch != NO_INDEX]
        return Usage(
            self.gpu,
            tally.limit,
            *tally.peaks,
            *tally.needs,
            peak=self._study(tally.peak_scene).peak() if tally.peak_scene else None,
            setup_allocated=tally.setup,
            typical_allocated=_median([row.peak_allocated for row in self._rows]),
            typical_length=_median(lengths),
            retries=tally.retries,
        )

    def _fails(self, row: Row) -> bool:
        """A later step fails if it needs more than the card has, or as much as the failed one."""
        if self._fall is None or self._fall.scene is None:
            return False
        stage = self._fall.scene.stage
        if row.step <= stage.steps_done:
            return False
        in_step = stage.activity == "training"
        if in_step and row.step == stage.steps_done + 1:
            return True
        return row.peak_allocated > self._tally.limit or (
            in_step and row.peak_allocated >= self._fall.needs
        )

    def _steps(self) -> Iterator[Step]:
        table, highest = self._replay.script.batches, 0
        stride = 1 + len(self._rows) * self._replay.script.ranks // MOST_STEP_RECORDS
        failed = next(filter(self._fails, self._rows), None)
        for number, row in enumerate(self._rows):
            record = row.peak_allocated > 1.001 * highest
            if number % stride == 0 or record or row in (failed, self._rows[-1]):
                highest = max(highest, row.peak_allocated)
                batch = None if row.batch == NO_INDEX else table.record(row.batch)
                executed = bool(row.executed) and not self._replay.rank
                yield Step(*row[:5], batch, self.gpu, executed, self._fails(row))

    def _failure(self) -> Failure | None:
        if (fall := self._fall) is None or fall.scene is None:
            return None
        stage = fall.scene.stage
        moment, tensor = self._study(fall.scene).before(fall.piece, fall.row, fall.reserved)
        first = stage.steps_done + (stage.activity == "training")
        later = sum(self._fails(row) for row in self._rows if row.step > first)
        return Failure(
            self.gpu, stage.steps_done, fall.requested, moment, tensor, fall.needs, later
        )

    def _leak(self, suspect: Suspect) -> Leak | None:
        fatal = self._fall.scene.stage.steps_done + 1 if self._fall and self._fall.scene else None
        rows = [row for row in self._rows if fatal is None or row.step < fatal]
        rows = rows if len(rows) > 1 else self._rows[:3]
        if len(rows) < 2:
            return None
        growth = (rows[-1].allocated - rows[0].allocated) // (len(rows) - 1)
        if growth < SLIGHT_LEAK:
            return None
        if fatal is None:
            spare = max(self._tally.limit - self._tally.needs[0], 0)
            fatal = rows[0].step + len(rows) + spare // growth
        return Leak(self.gpu, growth, suspect.tensor, suspect.holder, fatal)

    def _foreseen(self, leak: Leak | None, usage: Usage, total: int | None) -> Failure | None:
        """A leak that fills the card after the last step that there was time to replay."""
        if not (leak and leak.fatal_step and usage.peak and total) or self._replay.fall:
            return None
        if leak.fatal_step > total:
            return None
        usage.needed_allocated += (
            total + 1 - self._rows[0].step - len(self._rows)
        ) * leak.bytes_per_step
        usage.needed_reserved = max(usage.needed_reserved, usage.needed_allocated)
        moment = dataclasses.replace(usage.peak, step=leak.fatal_step)
        needs, later = usage.limit + leak.bytes_per_step, total - leak.fatal_step
        step = leak.fatal_step - 1
        return Failure(self.gpu, step, leak.bytes_per_step, moment, leak.tensor, needs, later)


def _median(values: list[int]) -> int:
    return sorted(values)[(len(values) - 1) // 2] if values else 0
