"""This module replays one rank's allocations over the whole run, against the GPU's memory limit."""

from __future__ import annotations

import time
import weakref
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from oomcast.agent.forecast.model.signature import NO_BATCH
from oomcast.agent.forecast.model.template_store import TemplateStore
from oomcast.agent.forecast.model.trace import AllocationTrace, TraceBuilder
from oomcast.agent.forecast.replay.breakdown import ReplayedSpan, ReplayedStep, Source
from oomcast.agent.forecast.replay.compiled_trace import GPU_AT, WIDTH, CompiledTrace, Sizes
from oomcast.agent.forecast.replay.executor import TraceExecutor
from oomcast.agent.forecast.replay.repeats import RepeatedSpans
from oomcast.agent.forecast.replay.schedule import NO_INDEX, Entry, Schedule, Stage
from oomcast.agent.virtual_gpu import journal
from oomcast.common.allocator import Allocator, OutOfMemory, Settings

NO_LIMIT = 2**60
# All of a run's replays share these, since compiling a trace takes longer than replaying it.
_compiled_traces = weakref.WeakKeyDictionary[AllocationTrace, tuple[CompiledTrace, Sizes]]()


class MemoryLimits(NamedTuple):
    """How much memory each GPU has for a replay, in bytes."""

    total: int  # all of the GPU's memory, which memory fractions refer to
    capacity: int  # what is left of it for PyTorch, after the CUDA overhead
    limit: int | None = None  # from --memory-limit
    # Serve requests that do not fit. Under the guard the job has met each failure already.
    overdraw: bool = False
    less: int = 0  # is taken off whichever limit applies


class Peaks(NamedTuple):
    """The most memory that was allocated to tensors, and the most that was reserved, in bytes."""

    allocated: int = 0
    reserved: int = 0


class StepStats(NamedTuple):
    """The memory of one GPU in one optimizer step, in bytes."""

    step: int
    peak_allocated: int
    peak_reserved: int
    allocated: int  # at the step's end
    reserved: int
    batch: int  # the index of its heaviest batch
    executed: int  # 0 or 1


@dataclass
class DeviceStats:
    """What a replay has measured on one GPU so far, in bytes."""

    limit: int
    peaks: Peaks = field(default_factory=Peaks)  # up to the first failure
    needs: Peaks = field(default_factory=Peaks)  # over the whole run, even past a failure
    setup: int = 0  # the most that was allocated before training
    retries: int = 0  # times that the allocator had to empty its cache
    peak_step: ReplayedStep | None = None  # the stage in which `needs.allocated` was reached
    rollout_step: ReplayedStep | None = None  # the heaviest of the steps that generate
    rollout_weight: tuple[int, ...] = ()  # by which that step was chosen
    step_peaks: Peaks = field(default_factory=Peaks)  # so far in the current step
    values: array[int] = field(default_factory=lambda: array("q"))  # each `StepStats`, flattened

    def steps(self) -> Iterator[StepStats]:
        width = len(StepStats._fields)
        return (
            StepStats(*self.values[at : at + width]) for at in range(0, len(self.values), width)
        )


@dataclass
class FirstOOM:
    """The first request that an allocator refused, which is where the real job would crash."""

    gpu: int
    span: int  # its place in the stage
    row: int  # of that span's compiled trace
    requested: int
    reserved: int
    steps_done: int  # that had been replayed, over all of the process's training runs
    # These two are filled in at the end of the stage.
    replayed_step: ReplayedStep | None = None
    needs: int = 0  # the stage's peak of allocated memory


class Replay:
    """Finds out whether one rank's run fits, by feeding all its allocations to model allocators.

    It goes through the schedule stage by stage. A span that has a trace is replayed as it ran, and
    any other is predicted by the template store for this rank's batch. The allocators keep their
    caches from one stage to the next, so fragmentation builds up as it would in the real run.

    The results are `first_oom` and `device_stats`. At the first failure the memory limit is lifted
    and the replay goes on, so that it also shows how much the whole run needs. `advance` may be
    called again whenever the schedule has grown.
    """

    def __init__(
        self,
        schedule: Schedule,
        store: TemplateStore,
        builder: TraceBuilder,
        limits: MemoryLimits,
        rank: int = 0,
    ) -> None:
        self.schedule, self.store, self.rank = schedule, store, rank
        self.device_stats: list[DeviceStats] = []  # by GPU
        self.first_oom: FirstOOM | None = None
        self.streams_keep_up = True  # See `Allocator`.
        self.resized: dict[str, int] = {}  # other sizes for a rollout engine's parts, by name
        self.forced_settings: Settings | None = None  # in place of those that the job has
        self.bounded = 0  # spans for which a heavier batch stood in
        self.unbounded: list[Source] = []  # spans heavier than any that was executed
        self.skipped = 0  # steps that were left out to save time
        self._builder, self.limits = builder, limits
        self._allocators: list[Allocator] = []
        self._executor = TraceExecutor(self._allocators, self._call)
        self._repeats = RepeatedSpans(self._executor)
        self._settings = Settings()
        self._stages_done = 0
        self._caps_version = -1
        self._max_weight: tuple[int, ...] = ()  # of the batches so far
        self._step_batch = NO_INDEX

    def advance(self, hurry_at: float = float("inf"), until_failure: bool = False) -> None:
        """Replay the stages that have been added since the last call.

        Once `time.monotonic()` is past `hurry_at`, a step that was not executed is left out unless
        its batch is the heaviest so far.
        """
        self._prepare()
        while self._stages_done < len(self.schedule) and not (until_failure and self.first_oom):
            stage = self.schedule[self._stages_done]
            self._stages_done += 1
            batch = self._heaviest_batch(stage)
            if stage.ends_step and batch != NO_INDEX:
                weight = self.schedule.batches.weight(batch)
                if (
                    weight <= self._max_weight
                    and not stage.executed
                    and time.monotonic() > hurry_at
                ):
                    self.skipped += 1
                    continue
                self._max_weight = max(self._max_weight, weight)
            self._play_stage(stage, batch)

    @property
    def expands_segments(self) -> bool:
        return self._settings.expandable_segments

    def could_overflow(self) -> bool:
        """Whether some batch that is heavier than any executed one might not fit.

        It assumes the worst: that all the memory beyond set-up grows with the square of the batch.
        """
        if self.first_oom or not self.unbounded:
            return False
        ratio = max(self.store.excess(*source) for source in self.unbounded) ** 2
        return any(
            stats.setup + (stats.needs.allocated - stats.setup) * ratio > stats.limit
            for stats in self.device_stats
        )

    def _prepare(self) -> None:
        """Catch up with the GPUs and the survivors' keys that the job has used since last time."""
        while len(self._allocators) < self._builder.gpus:
            allocator = Allocator(self._settings, self.limits.capacity)
            allocator.streams_keep_up = self.streams_keep_up
            allocator.overdraw = self.limits.overdraw
            self._allocators.append(allocator)
            self.device_stats.append(DeviceStats(self.limits.capacity))
            self._set_fraction(
                len(self.device_stats) - 1, self._settings.per_process_memory_fraction
            )
            if self.first_oom:
                self._lift_limits()
        if self._caps_version != self._builder.version:
            self._caps_version = self._builder.version
            executor = self._executor
            executor.caps = self._builder.caps()
            executor.survivors += [[] for _ in executor.caps[len(executor.survivors) :]]

    def _heaviest_batch(self, stage: Stage) -> int:
        batches = [
            self._own_batch(entry, batch) for entry, batch in stage.entries if batch != NO_INDEX
        ]
        return max(batches, key=self.schedule.batches.weight, default=NO_INDEX)

    def _own_batch(self, entry: Entry, batch: int) -> int:
        """Turn the index of rank 0's batch into this rank's, if this rank's is known."""
        return batch + self.rank if self.rank < entry.ranks else batch

    def _play_stage(self, stage: Stage, batch: int) -> None:
        executor, spans = self._executor, list[ReplayedSpan]()
        for allocator in self._allocators:
            allocator.reset_peaks()
        for entry, index in stage.entries:
            compiled, sizes, source = self._resolve(entry, index)
            if self.resized and compiled.engine_columns:
                sizes = array("q", sizes)
                for column, name in compiled.engine_columns.items():
                    sizes[column] = self.resized.get(name, sizes[column])
            executor.load(compiled)
            try:
                if source:
                    self._repeats.run(compiled, sizes)
                else:
                    executor.run(sizes)
            except OutOfMemory as error:
                self._fail(
                    compiled.code[executor.row * WIDTH + GPU_AT], len(spans), error.requested
                )
                executor.run(sizes)
            executor.unload()
            own = self._own_batch(entry, index)
            spans.append(
                ReplayedSpan(compiled, executor.block_sizes, executor.freed_survivors, own, source)
            )
        self._tally_stage(stage, spans, batch)

    def _resolve(self, entry: Entry, index: int) -> tuple[CompiledTrace, Sizes, Source | None]:
        """Return the events and sizes of a span on this rank, and their source if predicted."""
        batches, trace = self.schedule.batches, entry.trace
        own = self._own_batch(entry, index)
        if trace and (own == index or not self.store.knows(entry.role)):
            return self._as_it_ran(trace)
        point = NO_BATCH
        if own != NO_INDEX:
            point = self.store.point(batches.signature(own), batches.counts(own))
        if trace and point == self.store.point(batches.signature(index), batches.counts(index)):
            return self._as_it_ran(trace)
        template, sizes, exact = self.store.predict(entry.role, point)
        if not exact and self.store.bounds(entry.role, point):
            self.bounded += 1
        elif not exact:
            self.unbounded.append((entry.role, point))
        if trace is None or trace.skeleton == template.trace.skeleton:
            return template.compiled, sizes, (entry.role, point)
        # This is another rank's batch, in a span with one-time work that the template lacks. So
        # rank 0's events are kept, with the template's sizes wherever it has them.
        resized = trace.sized_like(template.trace, template.expand(sizes))
        return self._as_it_ran(trace)[0], array("q", resized), None

    def _as_it_ran(self, trace: AllocationTrace) -> tuple[CompiledTrace, Sizes, None]:
        if trace not in _compiled_traces:
            _compiled_traces[trace] = CompiledTrace(trace), array("q", trace.sizes())
        return *_compiled_traces[trace], None

    def _fail(self, gpu: int, span: int, requested: int) -> None:
        """Note the first failure, and lift the limits so that the replay can go on."""
        self._note_peaks()
        steps = len(self.device_stats[gpu].values) // len(StepStats._fields)
        reserved = self._allocators[gpu].reserved
        self.first_oom = FirstOOM(gpu, span, self._executor.row, requested, reserved, steps)
        self._lift_limits()

    def _lift_limits(self) -> None:
        for allocator in self._allocators:
            allocator.capacity = NO_LIMIT
            allocator.set_limit(None)

    def _note_peaks(self) -> None:
        for stats, allocator in zip(self.device_stats, self._allocators, strict=True):
            stats.peaks, stats.retries = _higher(stats.peaks, allocator), allocator.retries

    def _tally_stage(self, stage: Stage, spans: list[ReplayedSpan], batch: int) -> None:
        """Add the stage that has just been replayed to each GPU's statistics."""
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
            if allocator.peak_allocated > stats.needs.allocated:
                stats.peak_step = self._replayed_step(stage, spans, batch, gpu)
            stats.needs = _higher(stats.needs, allocator)
            if batch != NO_INDEX and any(span.compiled.generates for span in spans):
                self._note_rollout(stage, spans, batch, gpu)
            if stage.activity == "setup":
                stats.setup = max(stats.setup, allocator.peak_allocated)
            elif stage.activity == "training":
                stats.step_peaks = _higher(stats.step_peaks, allocator)
            if stage.ends_step:
                levels = (*stats.step_peaks, allocator.allocated, allocator.reserved)
                stats.values.extend(
                    (stage.steps_done + 1, *levels, self._step_batch, stage.executed)
                )
                stats.step_peaks = Peaks()

    def _note_rollout(self, stage: Stage, spans: list[ReplayedSpan], batch: int, gpu: int) -> None:
        stats = self.device_stats[gpu]
        peak = self._allocators[gpu].peak_allocated
        # The first step generates before the optimizer has its state, so any later one outranks it.
        weight = (stage.steps_done > 0, *self.schedule.batches.weight(batch), peak)
        if weight > stats.rollout_weight:
            stats.rollout_weight = weight
            stats.rollout_step = self._replayed_step(stage, spans, batch, gpu)

    def _replayed_step(
        self, stage: Stage, spans: list[ReplayedSpan], batch: int, gpu: int
    ) -> ReplayedStep:
        alive = [
            (block.size, origin) for queue in self._executor.survivors for block, origin in queue
        ]
        reserved = self._allocators[gpu].peak_reserved
        return ReplayedStep(stage, self.schedule.batches, batch, spans, alive, reserved)

    def _call(self, code: int, detail: Any) -> None:
        """Apply a journal event that is addressed to the allocators, such as `empty_cache`."""
        if code == journal.SET_FRACTION and detail[0] < len(self._allocators):
            self._set_fraction(*detail)
        elif code == journal.CONFIGURE:
            self._settings = self.forced_settings or Settings.parse(detail)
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
        """Limit a GPU to a fraction of its memory, or to --memory-limit if that is lower."""
        limits = (self.limits.limit, int(fraction * self.limits.total) if fraction < 1 else None)
        limit = min((limit for limit in limits if limit is not None), default=None)
        if self.limits.less:
            limit = min(self.limits.capacity, limit or NO_LIMIT) - self.limits.less
        if self.first_oom is None:
            self._allocators[gpu].set_limit(limit)
            self.device_stats[gpu].limit = min(
                self.limits.capacity, NO_LIMIT if limit is None else limit
            )


def _higher(peaks: Peaks, allocator: Allocator) -> Peaks:
    return Peaks(
        max(peaks.allocated, allocator.peak_allocated), max(peaks.reserved, allocator.peak_reserved)
    )
