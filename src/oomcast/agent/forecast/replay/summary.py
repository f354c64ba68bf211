"""This module turns a finished replay into the records of a capture."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

from oomcast.agent.forecast.replay.breakdown import KindOf, ReplayedStep, StepBreakdown
from oomcast.agent.forecast.replay.rank import Replay, StepStats
from oomcast.agent.forecast.replay.schedule import NO_INDEX
from oomcast.common.capture.memory import Failure, Leak, Step, TensorInfo, Timeline, Usage

# For all ranks together. A longer run keeps evenly spaced steps, and those that stand out.
MAX_STEP_RECORDS = 10_000
SLIGHT_LEAK = 2**16  # bytes a step. Slower growth is not reported.
Record = Step | Failure | Usage | Leak | Timeline


class Suspect(NamedTuple):
    """A tensor that may be leaking: each executed step left another like it alive."""

    gpu: int
    tensor: TensorInfo
    holder: str | None  # the variable that keeps it alive, if that was found
    since: int = 0  # the steps before it began to pile up


class Summary:
    """Makes the capture's records for one GPU of one rank. `device` is its index in that rank."""

    def __init__(self, replay: Replay, device: int, kind_of: KindOf) -> None:
        self._replay, self._device, self._kind_of = replay, device, kind_of
        self._stats = replay.device_stats[device]
        self._breakdowns: dict[int, StepBreakdown] = {}  # by the id of each one's step
        self._rows = list(self._stats.steps())
        self._first_oom = (
            replay.first_oom if replay.first_oom and replay.first_oom.gpu == device else None
        )
        self.gpu = replay.rank * len(replay.device_stats) + device  # among all ranks' GPUs

    def records(self, suspects: list[Suspect], total_steps: int | None) -> Iterator[Record]:
        """Yield the steps, any leak, any failure, the timeline of the worst step, and the usage."""
        usage = self._usage()
        suspect = next((each for each in suspects if each.gpu == self._device), None)
        leak = self._leak(suspect) if suspect else None
        yield from self._step_records()
        yield from filter(
            None, [leak, self._failure() or self._extrapolated_failure(leak, usage, total_steps)]
        )
        shown = self._first_oom.replayed_step if self._first_oom else self._stats.peak_step
        if shown:
            yield self._step_breakdown(shown).timeline(self.gpu)
        yield usage

    def _step_breakdown(self, replayed_step: ReplayedStep) -> StepBreakdown:
        if id(replayed_step) not in self._breakdowns:
            made = StepBreakdown(replayed_step, self._device, self._replay.store, self._kind_of)
            self._breakdowns[id(replayed_step)] = made
        return self._breakdowns[id(replayed_step)]

    def _usage(self) -> Usage:
        stats, batches = self._stats, self._replay.schedule.batches
        lengths = [batches.signature(r.batch).length for r in self._rows if r.batch != NO_INDEX]
        return Usage(
            self.gpu,
            stats.limit,
            *stats.peaks,
            *stats.needs,
            peak=self._step_breakdown(stats.peak_step).peak() if stats.peak_step else None,
            setup_allocated=stats.setup,
            typical_allocated=_median([row.peak_allocated for row in self._rows]),
            typical_length=_median(lengths),
            retries=stats.retries,
            phase_peaks=self._phase_peaks(),
        )

    def _phase_peaks(self) -> dict[str, int]:
        """The heaviest step may reuse an earlier rollout, so the heaviest with one counts too."""
        stats, peaks = self._stats, dict[str, int]()
        for step in filter(None, [stats.rollout_step, stats.rollout_step and stats.peak_step]):
            for phase, size in self._step_breakdown(step).phase_peaks().items():
                peaks[phase] = max(peaks.get(phase, 0), size)
        return peaks

    def _fails(self, row: StepStats) -> bool:
        """Whether a step would fail, if the job somehow got that far.

        After the first failure, a step fails if it needs more than the GPU has, or as much as the
        step that failed.
        """
        if self._first_oom is None or self._first_oom.replayed_step is None:
            return False
        stage = self._first_oom.replayed_step.stage
        if row.step <= stage.steps_done:
            return False
        in_step = stage.activity == "training"
        if in_step and row.step == stage.steps_done + 1:
            return True
        return row.peak_allocated > self._stats.limit or (
            in_step and row.peak_allocated >= self._first_oom.needs
        )

    def _step_records(self) -> Iterator[Step]:
        batches, highest = self._replay.schedule.batches, 0
        stride = 1 + len(self._rows) * self._replay.schedule.ranks // MAX_STEP_RECORDS
        failed = next(filter(self._fails, self._rows), None)
        for number, row in enumerate(self._rows):
            new_high = row.peak_allocated > 1.001 * highest
            if number % stride == 0 or new_high or row in (failed, self._rows[-1]):
                highest = max(highest, row.peak_allocated)
                batch = None if row.batch == NO_INDEX else batches.record(row.batch)
                executed = bool(row.executed) and not self._replay.rank
                yield Step(*row[:5], batch, self.gpu, executed, self._fails(row))

    def _failure(self) -> Failure | None:
        if (first_oom := self._first_oom) is None or first_oom.replayed_step is None:
            return None
        stage = first_oom.replayed_step.stage
        moment, tensor = self._step_breakdown(first_oom.replayed_step).before(
            first_oom.span, first_oom.row, first_oom.reserved
        )
        first = first_oom.replayed_step.step
        later = sum(self._fails(row) for row in self._rows if row.step > first)
        return Failure(
            self.gpu, stage.steps_done, first_oom.requested, moment, tensor, first_oom.needs, later
        )

    def _leak(self, suspect: Suspect) -> Leak | None:
        """Measure how fast memory grows between steps, and at which step it fills the GPU."""
        fatal = None
        if self._first_oom and self._first_oom.replayed_step:
            fatal = self._first_oom.replayed_step.stage.steps_done + 1
        leaking = self._rows[suspect.since :]
        rows = [row for row in leaking if fatal is None or row.step < fatal]
        rows = rows if len(rows) > 1 else leaking[:3]
        if len(rows) < 2:
            return None
        growth = (rows[-1].allocated - rows[0].allocated) // (len(rows) - 1)
        if growth < SLIGHT_LEAK:
            return None
        if fatal is None:
            spare = max(self._stats.limit - self._stats.needs.allocated, 0)
            fatal = rows[0].step + len(rows) + spare // growth
        return Leak(self.gpu, growth, suspect.tensor, suspect.holder, fatal)

    def _extrapolated_failure(
        self, leak: Leak | None, usage: Usage, total: int | None
    ) -> Failure | None:
        """Return the failure of a leak that fills the GPU after the last step that was replayed.

        It also adds the growth over the remaining steps to `usage`.
        """
        if not (leak and leak.fatal_step and usage.peak and total) or self._replay.first_oom:
            return None
        if leak.fatal_step > total:
            return None
        steps_left = total + 1 - self._rows[0].step - len(self._rows)
        usage.needed_allocated += steps_left * leak.bytes_per_step
        usage.needed_reserved = max(usage.needed_reserved, usage.needed_allocated)
        moment = dataclasses.replace(usage.peak, step=leak.fatal_step)
        needs, later = usage.limit + leak.bytes_per_step, total - leak.fatal_step
        step = leak.fatal_step - 1
        return Failure(self.gpu, step, leak.bytes_per_step, moment, leak.tensor, needs, later)


def _median(values: list[int]) -> int:
    return sorted(values)[(len(values) - 1) // 2] if values else 0
