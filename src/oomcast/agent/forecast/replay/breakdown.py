"""This module works out which tensors were alive at each point of a replayed stage.

That is slow, so it is done only for the stages that a report shows: the peak and the failure.
"""

from __future__ import annotations

import collections
import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from oomcast.agent.forecast.model.signature import Point
from oomcast.agent.forecast.model.template_store import Role, TemplateStore
from oomcast.agent.forecast.model.trace import ALLOCATE_SLOT, FREE_SLOT
from oomcast.agent.forecast.replay.compiled_trace import WIDTH, CompiledTrace, Sizes
from oomcast.agent.forecast.replay.schedule import NO_INDEX, Batches, Stage
from oomcast.agent.virtual_gpu.journal import Allocation, format_site
from oomcast.common.capture.memory import Batch, Moment, TensorInfo, Timeline
from oomcast.common.terms import Kind

MAX_TENSORS = 12  # that are listed as the largest
MAX_TIMELINE_POINTS = 300
KindOf = Callable[[Allocation], Kind]
Source = tuple[Role, Point]  # what a span was predicted for
LiveBlock = tuple[int, Allocation]  # a block's size, and the request that it serves
# One allocation or free: its span, its row there, its size (negative for a free) and its request.
# A stage may have a million, so these are plain tuples.
Change = tuple[int, int, int, Allocation]
_SIGNS = {ALLOCATE_SLOT: 1, FREE_SLOT: -1}


class ReplayedSpan(NamedTuple):
    """What one span did in a replay."""

    compiled: CompiledTrace
    block_sizes: Sizes  # by slot, after the allocator's rounding
    freed_survivors: list[tuple[int, int, Allocation]]  # row, size, survivor
    batch: int  # its index in the schedule
    source: Source | None  # None unless it was predicted from a template


@dataclass
class ReplayedStep:
    """A record of one replayed stage, kept so that it can be examined afterwards.

    Replay itself only counts bytes. For the stage with the peak, and for the one that fails, it
    keeps this: the spans that ran, the size of each block that they were given, and what was alive
    at the end. From those, `StepBreakdown` rebuilds any moment of the stage without replaying it
    again.
    """

    stage: Stage
    batches: Batches
    heaviest_batch: int
    spans: Sequence[ReplayedSpan]
    alive_after: list[LiveBlock]
    reserved: int  # the most during the stage

    @property
    def step(self) -> int:
        """The number of this training step, from 1; outside training, that of the last one."""
        stage = self.stage
        return stage.steps_done + 1 if stage.activity == "training" else stage.steps_done


class StepBreakdown:
    """Says which tensors filled one GPU at any moment of a `ReplayedStep`, and of what kinds."""

    def __init__(
        self, replayed_step: ReplayedStep, gpu: int, store: TemplateStore, kind_of: KindOf
    ) -> None:
        self._replayed_step, self._store = replayed_step, store
        self._gpu, self._kind_of = gpu, functools.cache(kind_of)
        # Undoing what each span left and freed gives what was alive when the stage began.
        self._alive_before = collections.Counter(
            t for t in replayed_step.alive_after if t[1].gpu == gpu
        )
        for span in replayed_step.spans:
            for slot, _ in span.compiled.survivors:
                made = span.compiled.allocations[slot]
                if made.gpu == gpu and span.block_sizes[slot]:
                    self._alive_before[span.block_sizes[slot], made] -= 1
            freed = span.freed_survivors
            self._alive_before.update((size, made) for _, size, made in freed if made.gpu == gpu)
        self._all_changes: list[Change] = []
        for number, span in enumerate(replayed_step.spans):
            self._all_changes += self._changes(number, span)
        # How far the allocated memory has risen after each of them.
        self._levels = list(itertools.accumulate(map(operator.itemgetter(2), self._all_changes)))

    def peak(self) -> Moment:
        """Return the moment at which the most memory was allocated."""
        top = max(self._levels, default=-1)
        end = self._levels.index(top) + 1 if top >= 0 else 0
        return self._moment(
            end, self._all_changes[end - 1] if end else None, self._replayed_step.reserved
        )

    def phase_peaks(self) -> dict[str, int]:
        """Return the most that is allocated in each phase, in the order in which they come."""
        start, peaks = sum(self._by_kind(self._alive_before).values()), dict[str, int]()
        for (_, _, size, allocation), level in zip(self._all_changes, self._levels, strict=True):
            if size > 0:
                peaks[allocation.phase] = max(peaks.get(allocation.phase, 0), start + level)
        return peaks

    def before(self, span: int, row: int, reserved: int) -> tuple[Moment, TensorInfo]:
        """Return the moment just before the allocation at this span and row, and its tensor."""
        end = next(i for i, change in enumerate(self._all_changes) if change[:2] == (span, row))
        _, _, size, allocation = change = self._all_changes[end]
        return self._moment(end, change, reserved), self.describe(size, allocation)

    def timeline(self, gpu: int) -> Timeline:
        """Return the memory of each kind of tensor over the course of the stage.

        Each point is the highest of the stretch that it stands for, so that no peak is lost.
        """
        changes, kind_of = self._all_changes, self._kind_of
        kinds = collections.defaultdict(int, self._by_kind(self._alive_before))
        stride = max(1, math.ceil(len(changes) / MAX_TIMELINE_POINTS))
        points: list[tuple[str, dict[str, int]]] = []
        phase = next((made.phase for _, _, size, made in changes if size > 0), "setup")
        for start in range(0, len(changes), stride):
            levels = self._levels[start : start + stride]
            highest = levels.index(max(levels))
            for index, (_, _, size, allocation) in enumerate(changes[start : start + stride]):
                kinds[kind_of(allocation)] += size
                if size > 0:
                    phase = allocation.phase
                if index == highest:
                    points.append((phase, dict(kinds)))
        series = {kind: [point[1].get(kind, 0) for point in points] for kind in kinds}
        series = {kind: values for kind, values in series.items() if any(values)}
        return Timeline(gpu, self._replayed_step.step, series, [point[0] for point in points])

    def describe(self, size: int, allocation: Allocation) -> TensorInfo:
        """Describe the tensor in a block of `size` bytes, with its shape if that is known."""
        # A template's allocation has the shape that it had in a sample, which may be another batch.
        own_shape = allocation.size <= size <= allocation.size * 1.25 + 2**20
        return describe(allocation, self._kind_of, None if own_shape else size)

    def _changes(self, number: int, span: ReplayedSpan) -> list[Change]:
        """Return a span's allocations and frees on this GPU, in order."""
        allocations, code, gpu = self._origins(span), span.compiled.code, self._gpu
        sizes = [
            span.block_sizes[slot] * (made.gpu == gpu) for slot, made in enumerate(allocations)
        ]
        freed = span.freed_survivors
        changes = [(number, row, -size, made) for row, size, made in freed if made.gpu == gpu]
        changes += [
            (number, row, _SIGNS[action] * sizes[slot], allocations[slot])
            for row, (action, slot) in enumerate(zip(code[::WIDTH], code[1::WIDTH], strict=True))
            if action in _SIGNS and sizes[slot]
        ]
        return sorted(changes, key=operator.itemgetter(1))

    def _origins(self, span: ReplayedSpan) -> list[Allocation]:
        """Return a span's allocations by slot, with their true shapes where those are known.

        They are known for a predicted span if its very batch has been executed since.
        """
        executed = span.source and self._store.executed(*span.source)
        if not executed or len(executed.allocations) != len(span.compiled.allocations):
            return span.compiled.allocations
        origins = list(executed.allocations)
        for slot, _ in span.compiled.survivors:  # Later frees name the template's objects.
            origins[slot] = span.compiled.allocations[slot]
        return origins

    def _by_kind(self, alive: collections.Counter[LiveBlock]) -> collections.Counter[str]:
        kinds = collections.Counter[str]()
        for (size, allocation), count in alive.items():
            if count:
                kinds[self._kind_of(allocation)] += size * count
        return kinds

    def _moment(self, end: int, change: Change | None, reserved: int) -> Moment:
        """Describe the GPU after the first `end` changes. `change` gives the phase and batch."""
        alive = self._alive_before.copy()
        for _, _, size, allocation in self._all_changes[:end]:
            alive[abs(size), allocation] += 1 if size > 0 else -1
        breakdown = dict(self._by_kind(alive).most_common())
        allocated = sum(breakdown.values())
        activity = self._replayed_step.stage.activity
        span, _, _, cause = change or (None, 0, 0, None)
        training_phase = cause.phase if cause else "forward"
        return Moment(
            step=self._replayed_step.step,
            phase=training_phase if activity == "training" else activity,
            allocated=allocated,
            reserved=max(reserved, allocated),
            breakdown=breakdown,
            tensors=self._largest(alive),
            batch=self._batch(span),
        )

    def _batch(self, span: int | None) -> Batch | None:
        index = NO_INDEX if span is None else self._replayed_step.spans[span].batch
        index = self._replayed_step.heaviest_batch if index == NO_INDEX else index
        return None if index == NO_INDEX else self._replayed_step.batches.record(index)

    def _largest(self, alive: collections.Counter[LiveBlock]) -> list[TensorInfo]:
        """Return the tensors that take the most memory, with like ones counted together."""
        groups: dict[tuple[object, ...], TensorInfo] = {}
        for (size, allocation), count in alive.items():
            if count > 0:
                info = self.describe(size, allocation)
                info.count = 0
                alike = (info.size, info.kind, tuple(info.shape), info.dtype, info.site)
                groups.setdefault(alike, info).count += count
        ranked = sorted(groups.values(), key=lambda info: -info.size * info.count)
        return ranked[:MAX_TENSORS]


def describe(allocation: Allocation, kind_of: KindOf, size: int | None = None) -> TensorInfo:
    """Describe an allocation for a capture. If another `size` is given, the shape is left out."""
    return TensorInfo(
        size=size or allocation.size,
        kind=kind_of(allocation),
        shape=[] if size else list(allocation.shape),
        dtype=allocation.dtype,
        module=allocation.module,
        site=format_site(allocation.site),
    )
