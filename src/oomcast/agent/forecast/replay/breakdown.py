"""What was alive at each point of a replayed stage, worked out only for those that matter."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from oomcast.agent.forecast.model.signature import Point
from oomcast.agent.forecast.model.template_store import Role, TemplateStore
from oomcast.agent.forecast.model.trace import MALLOC, RELEASE
from oomcast.agent.forecast.replay.compiled_trace import WIDTH, CompiledTrace, Sizes
from oomcast.agent.forecast.replay.schedule import NO_INDEX, Batches, Stage
from oomcast.agent.virtual_gpu.journal import Allocation
from oomcast.common.capture.memory import Batch, Moment, TensorInfo, Timeline

LARGEST_TENSORS = 12
TIMELINE_POINTS = 300
KindOf = Callable[[Allocation], str]
Source = tuple[Role, Point]
Tensor = tuple[int, Allocation]  # the size of its block, and its origin


class ReplayedSpan(NamedTuple):
    compiled: CompiledTrace
    granted: Sizes
    dropped: list[tuple[int, int, Allocation]]
    batch: int
    source: Source | None  # when a template stood in


class Change(NamedTuple):
    span: int
    row: int
    size: int  # negative for a free
    allocation: Allocation


@dataclass
class ReplayedStep:
    stage: Stage
    table: Batches
    heaviest_batch: int
    spans: Sequence[ReplayedSpan]
    alive_after: list[Tensor]
    reserved: int

    @property
    def step(self) -> int:
        return self.stage.steps_done + (self.stage.activity == "training")


class StepBreakdown:
    """One GPU's view of a scene."""

    def __init__(
        self, replayed_step: ReplayedStep, gpu: int, store: TemplateStore, kind_of: KindOf
    ) -> None:
        self._replayed_step, self._store, self._kind_of = replayed_step, store, kind_of
        self._gpu = gpu
        self._before = collections.Counter(t for t in replayed_step.alive_after if t[1].gpu == gpu)
        for _, _, size, allocation in self._changes(refresh=False):
            self._before[abs(size), allocation] -= 1 if size > 0 else -1
        self._all = list(self._changes(refresh=True))

    def peak(self) -> Moment:
        level, top, end = 0, 0, 0
        for index, change in enumerate(self._all):
            level += change.size
            if level > top or (level == top and not end):
                top, end = level, index + 1
        return self._moment(end, self._all[end - 1] if end else None, self._replayed_step.reserved)

    def before(self, span: int, row: int, reserved: int) -> tuple[Moment, TensorInfo]:
        """The moment at which an allocation was asked for, and that allocation."""
        end = next(i for i, change in enumerate(self._all) if change[:2] == (span, row))
        change = self._all[end]
        return self._moment(end, change, reserved), self.describe(change.size, change.allocation)

    def timeline(self, gpu: int) -> Timeline:
        """Each point is the highest of its stretch, so that no peak is lost."""
        kinds = self._by_kind(self._before)
        stride, level = max(1, -(-len(self._all) // TIMELINE_POINTS)), 0
        points: list[tuple[int, str, dict[str, int]]] = []
        phase = next((c.allocation.phase for c in self._all if c.size > 0), "setup")
        for index, (_, _, size, allocation) in enumerate(self._all):
            kinds[self._kind_of(allocation)] += size
            level, phase = level + size, allocation.phase if size > 0 else phase
            if index % stride == 0:
                points.append((level, phase, dict(kinds)))
            elif level > points[-1][0]:
                points[-1] = (level, phase, dict(kinds))
        series = {kind: [point[2].get(kind, 0) for point in points] for kind in kinds}
        series = {kind: values for kind, values in series.items() if any(values)}
        return Timeline(gpu, self._replayed_step.step, series, [point[1] for point in points])

    def describe(self, size: int, allocation: Allocation) -> TensorInfo:
        # A template's allocation has the shape of the batch that it was learned on.
        own_shape = allocation.size <= size <= allocation.size * 1.25 + 2**20
        return describe(allocation, self._kind_of, None if own_shape else size)

    def _changes(self, refresh: bool) -> Iterator[Change]:
        for number, span in enumerate(self._replayed_step.spans):
            allocations = self._origins(span) if refresh else span.compiled.allocations
            code = span.compiled.code
            changes = [Change(number, row, -size, origin) for row, size, origin in span.dropped]
            for row, (action, slot) in enumerate(zip(code[::WIDTH], code[1::WIDTH], strict=True)):
                if action in (MALLOC, RELEASE) and (size := span.granted[slot]):
                    sign = 1 if action == MALLOC else -1
                    changes.append(Change(number, row, sign * size, allocations[slot]))
            changes.sort(key=lambda change: change.row)
            yield from (change for change in changes if change.allocation.gpu == self._gpu)

    def _origins(self, span: ReplayedSpan) -> list[Allocation]:
        """If this very batch has been executed since, its tensors have the true shapes."""
        executed = span.source and self._store.executed(*span.source)
        if not executed or len(executed.allocations) != len(span.compiled.allocations):
            return span.compiled.allocations
        origins = list(executed.allocations)
        for slot, _ in span.compiled.survivors:  # these are freed under the template's name
            origins[slot] = span.compiled.allocations[slot]
        return origins

    def _by_kind(self, alive: collections.Counter[Tensor]) -> collections.Counter[str]:
        kinds = collections.Counter[str]()
        for (size, allocation), count in alive.items():
            if count:
                kinds[self._kind_of(allocation)] += size * count
        return kinds

    def _moment(self, end: int, change: Change | None, reserved: int) -> Moment:
        alive = self._before.copy()
        for _, _, size, allocation in self._all[:end]:
            alive[abs(size), allocation] += 1 if size > 0 else -1
        breakdown = dict(self._by_kind(alive).most_common())
        phase, allocated = self._replayed_step.stage.activity, sum(breakdown.values())
        if phase == "training":
            phase = change.allocation.phase if change else "forward"
        return Moment(
            step=self._replayed_step.step,
            phase=phase,
            allocated=allocated,
            reserved=max(reserved, allocated),
            breakdown=breakdown,
            tensors=self._largest(alive),
            batch=self._batch(change),
        )

    def _batch(self, change: Change | None) -> Batch | None:
        index = self._replayed_step.spans[change.span].batch if change else NO_INDEX
        index = self._replayed_step.heaviest_batch if index == NO_INDEX else index
        return None if index == NO_INDEX else self._replayed_step.table.record(index)

    def _largest(self, alive: collections.Counter[Tensor]) -> list[TensorInfo]:
        groups: dict[tuple[object, ...], TensorInfo] = {}
        for (size, allocation), count in alive.items():
            if count > 0:
                info = self.describe(size, allocation)
                info.count = 0
                alike = (info.size, info.kind, tuple(info.shape), info.dtype, info.site)
                groups.setdefault(alike, info).count += count
        ranked = sorted(groups.values(), key=lambda info: -info.size * info.count)
        return ranked[:LARGEST_TENSORS]


def describe(allocation: Allocation, kind_of: KindOf, size: int | None = None) -> TensorInfo:
    """With a `size` of its own, the tensor's shape is not known."""
    return TensorInfo(
        size=size or allocation.size,
        kind=kind_of(allocation),
        shape=[] if size else list(allocation.shape),
        dtype=allocation.dtype,
        module=allocation.module,
        site=":".join(map(str, allocation.site)) if allocation.site else None,
    )
