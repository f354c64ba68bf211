"""One rank's pass over the script, through the allocator and against the GPU's limit."""

from __future__ import annotations

import time
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from oomcast.agent.forecast.model.signature import NO_BATCH
from oomcast.agent.forecast.model.template_store import TemplateStore
from oomcast.agent.forecast.model.trace import AllocationTrace, TraceBuilder
from oomcast.agent.forecast.replay.breakdown import ReplayedSpan, ReplayedStep, Source
from oomcast.agent.forecast.replay.compiled_trace import WIDTH, CompiledTrace, Sizes
from oomcast.agent.forecast.replay.executor import TraceExecutor
from oomcast.agent.forecast.replay.schedule import NO_INDEX, Entry, Schedule, Stage
from oomcast.agent.virtual_gpu import journal
from oomcast.common.allocator import Allocator, OutOfMemory, Settings

NO_LIMIT = 2**60


class MemoryLimits(NamedTuple):
    total: int  # of the GPU, which memory fractions refer to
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
class DeviceStats:
    """What one GPU has been through."""

    limit: int
    peaks: tuple[int, int] = (0, 0)  # allocated and reserved, up to the failure
    needs: tuple[int, int] = (0, 0)
    setup: int = 0
    retries: int = 0
    peak_step: ReplayedStep | None = None
    step_peaks: tuple[int, int] = (0, 0)
    values: array[int] = field(default_factory=lambda: array("q"))

    def rows(self) -> Iterator[Row]:
        width = len(Row._fields)
        return (Row(*self.values[at : at + width]) for at in range(0, len(self.values), width))


@dataclass
class FirstOOM:
    """The first request that was refused."""

    gpu: int
    span: int
    row: int
    requested: int
    reserved: int
    replayed_step: ReplayedStep | None = None
    needs: int = 0


class Replay:
    """At the first failure the limit is lifted, so that the rest shows what the run needs."""

    def __init__(
        self,
        schedule: Schedule,
        store: TemplateStore,
        builder: TraceBuilder,
        limits: MemoryLimits,
        rank: int = 0,
    ) -> None:
        self.schedule, self.store, self.rank = schedule, store, rank
        self.device_stats: list[DeviceStats] = []
        self.first_oom: FirstOOM | None = None
        self.streams_keep_up = True
        self.bounded = 0  # spans for which a heavier batch stood in
        self.unbounded: list[Source] = []  # spans heavier than any that was executed
        self.skipped = 0
        self._builder, self._limits = builder, limits
        self._allocators: list[Allocator] = []
        self._executor = TraceExecutor(self._allocators, self._call)
        self._settings = Settings()
        self._done, self._version = 0, -1
        self._heaviest: tuple[int, ...] = ()
        self._step_batch = NO_INDEX
        self._compiled_traces: dict[AllocationTrace, tuple[CompiledTrace, Sizes]] = {}

    def advance(self, hurry_at: float = float("inf")) -> None:
        """Past `hurry_at` on the monotonic clock, only steps that set a record are played."""
        self._prepare()
        while self._done < len(self.schedule):
            stage = self.schedule[self._done]
            self._done += 1
            batch = self._heaviest_batch(stage)
            if stage.ends_step and batch != NO_INDEX:
                weight = self.schedule.batches.weight(batch)
                if weight <= self._heaviest and not stage.executed and time.monotonic() > hurry_at:
                    self.skipped += 1
                    continue
                self._heaviest = max(self._heaviest, weight)
            self._play(stage, batch)

    def could_overflow(self) -> bool:
        """Whether a batch heavier than any executed might not fit, were all its cost quadratic."""
        if self.first_oom or not self.unbounded:
            return False
        ratio = max(self.store.excess(*source) for source in self.unbounded) ** 2
        return any(t.setup + (t.needs[0] - t.setup) * ratio > t.limit for t in self.device_stats)

    def _prepare(self) -> None:
        while len(self._allocators) < self._builder.gpus:
            allocator = Allocator(self._settings, self._limits.capacity)
            allocator.streams_keep_up = self.streams_keep_up
            allocator.overdraw = self._limits.forgiving
            self._allocators.append(allocator)
            self.device_stats.append(DeviceStats(self._limits.capacity))
            self._set_fraction(
                len(self.device_stats) - 1, self._settings.per_process_memory_fraction
            )
            if self.first_oom:
                self._lift_limits()
        if self._version != self._builder.version:
            self._version, self._executor.caps = self._builder.version, self._builder.caps()
            self._executor.kept += [[] for _ in self._executor.caps[len(self._executor.kept) :]]

    def _heaviest_batch(self, stage: Stage) -> int:
        batches = [self._own(entry, batch) for entry, batch in stage.entries if batch != NO_INDEX]
        return max(batches, key=self.schedule.batches.weight, default=NO_INDEX)

    def _own(self, entry: Entry, batch: int) -> int:
        return batch + self.rank if self.rank < entry.ranks else batch

    def _play(self, stage: Stage, batch: int) -> None:
        executor, spans = self._executor, list[ReplayedSpan]()
        for allocator in self._allocators:
            allocator.reset_peaks()
        for entry, index in stage.entries:
            compiled, sizes, source = self._resolve(entry, index)
            executor.load(compiled)
            try:
                executor.run(sizes)
            except OutOfMemory as error:
                self._fail(compiled.code[executor.row * WIDTH + 2], len(spans), error.requested)
                executor.run(sizes)
            executor.unload()
            own = self._own(entry, index)
            spans.append(ReplayedSpan(compiled, executor.granted, executor.dropped, own, source))
        self._count(stage, spans, batch)

    def _resolve(self, entry: Entry, index: int) -> tuple[CompiledTrace, Sizes, Source | None]:
        own, table, trace = self._own(entry, index), self.schedule.batches, entry.trace
        if trace and (own == index or not self.store.knows(entry.role)):
            return self._as_it_ran(trace)
        point = NO_BATCH
        if own != NO_INDEX:
            point = self.store.point(table.signature(own), table.counts(own))
        if trace and point == self.store.point(table.signature(index), table.counts(index)):
            return self._as_it_ran(trace)
        template, sizes, exact = self.store.predict(entry.role, point)
        if not exact and self.store.bounds(entry.role, point):
            self.bounded += 1
        elif not exact:
            self.unbounded.append((entry.role, point))
        if trace is None or trace.skeleton == template.trace.skeleton:
            return template.compiled, sizes, (entry.role, point)
        # Another rank's batch, in a span with one-time work that the template lacks.
        resized = trace.sized_like(template.trace, template.expand(sizes))
        return self._as_it_ran(trace)[0], array("q", resized), None

    def _as_it_ran(self, trace: AllocationTrace) -> tuple[CompiledTrace, Sizes, None]:
        if trace not in self._compiled_traces:
            self._compiled_traces[trace] = CompiledTrace(trace), array("q", trace.sizes())
        return *self._compiled_traces[trace], None

    def _fail(self, gpu: int, span: int, requested: int) -> None:
        self._note_peaks()
        self.first_oom = FirstOOM(
            gpu, span, self._executor.row, requested, self._allocators[gpu].reserved
        )
        self._lift_limits()

    def _lift_limits(self) -> None:
        for allocator in self._allocators:
            allocator.capacity = NO_LIMIT
            allocator.set_limit(None)

    def _note_peaks(self) -> None:
        for stats, allocator in zip(self.device_stats, self._allocators, strict=True):
            stats.peaks, stats.retries = _higher(stats.peaks, allocator), allocator.retries

    def _count(self, stage: Stage, spans: list[ReplayedSpan], batch: int) -> None:
        if self.first_oom is None:
            self._note_peaks()
        elif self.first_oom.replayed_step is None:
            self.first_oom.replayed_step = self._replayed_step(
                stage, spans, batch, self.first_oom.gpu
            )
            self.first_oom.needs = self._allocators[self.first_oom.gpu].peak_allocated
        if stage.activity == "training" and batch != NO_INDEX:
            self._step_batch = batch
        for gpu, (stats, allocator) in enumerate(
            zip(self.device_stats, self._allocators, strict=True)
        ):
            if allocator.peak_allocated > stats.needs[0]:
                stats.peak_step = self._replayed_step(stage, spans, batch, gpu)
            stats.needs = _higher(stats.needs, allocator)
            if stage.activity == "setup":
                stats.setup = max(stats.setup, allocator.peak_allocated)
            elif stage.activity == "training":
                stats.step_peaks = _higher(stats.step_peaks, allocator)
            if stage.ends_step:
                levels = (*stats.step_peaks, allocator.allocated, allocator.reserved)
                stats.values.extend(
                    (stage.steps_done + 1, *levels, self._step_batch, stage.executed)
                )
                stats.step_peaks = (0, 0)

    def _replayed_step(
        self, stage: Stage, spans: list[ReplayedSpan], batch: int, gpu: int
    ) -> ReplayedStep:
        alive = [(block.size, origin) for queue in self._executor.kept for block, origin in queue]
        reserved = self._allocators[gpu].peak_reserved
        return ReplayedStep(stage, self.schedule.batches, batch, spans, alive, reserved)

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
        limits = (self._limits.limit, int(fraction * self._limits.total) if fraction < 1 else None)
        limit = min((limit for limit in limits if limit is not None), default=None)
        if self.first_oom is None:
            self._allocators[gpu].set_limit(limit)
            self.device_stats[gpu].limit = min(
                self._limits.capacity, NO_LIMIT if limit is None else limit
            )


def _higher(peaks: tuple[int, int], allocator: Allocator) -> tuple[int, int]:
    return max(peaks[0], allocator.peak_allocated), max(peaks[1], allocator.peak_reserved)
