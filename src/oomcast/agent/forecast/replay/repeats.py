"""This module spares the allocator the large requests of a span that it has served before.

The pools of large blocks are independent of those of small ones, until either has to grow. Most
spans free all the large blocks that they take, and so leave those pools as they found them. If the
same sizes come again while that holds, they would get the same blocks. Small requests are always
replayed, since the last batch's tensors lie among them and differ from step to step.
"""

from __future__ import annotations

import functools
import zlib
from array import array
from typing import NamedTuple

from oomcast.agent.forecast.replay.compiled_trace import Code, CompiledTrace, Sizes
from oomcast.agent.forecast.replay.executor import TraceExecutor
from oomcast.common.allocator import Allocator, MustGrow, is_small

MIN_ALLOCATIONS = 256  # in a span. A shorter one is replayed as quickly as it is looked up.
MAX_OUTCOMES = 8192


class _Compressed:
    """A span's block sizes, which are read only for the few stages that a report shows."""

    def __init__(self, sizes: array[int]) -> None:
        self._packed = zlib.compress(sizes, 1)

    @functools.cached_property
    def _sizes(self) -> array[int]:
        return array("q", zlib.decompress(self._packed))

    def __getitem__(self, slot: int) -> int:
        return self._sizes[slot]


class _Outcome(NamedTuple):
    small_rows: Code
    rise: int  # of the allocated memory, at the span's peak
    block_sizes: _Compressed


class RepeatedSpans:
    """Runs spans on an executor, to the same effect as its own `run`."""

    def __init__(self, executor: TraceExecutor) -> None:
        self.hits = 0
        self._executor = executor
        self._state = (0, 0)  # of the large pools, in which these outcomes were seen
        self._outcomes: dict[tuple[CompiledTrace, bytes], _Outcome] = {}

    def run(self, compiled: CompiledTrace, sizes: Sizes) -> None:
        """Run the span that the executor has loaded."""
        executor = self._executor
        if len(compiled.allocations) < MIN_ALLOCATIONS or not self._applies(compiled, sizes):
            executor.run(sizes)
            return
        allocator = executor.allocators[0]
        state = executor.large_changes, allocator.resizes
        if state != self._state or len(self._outcomes) >= MAX_OUTCOMES:
            self._state, self._outcomes = state, {}
        key = compiled, array("q", sizes).tobytes()
        if outcome := self._outcomes.get(key):
            self._repeat(allocator, outcome, sizes)
        elif outcome := self._observe(allocator, compiled, sizes):
            self._outcomes[key] = outcome

    def _applies(self, compiled: CompiledTrace, sizes: Sizes) -> bool:
        allocators = self._executor.allocators
        if len(allocators) != 1 or allocators[0].settings.garbage_collection_threshold:
            return False  # The collector goes by when each cached block was last used.
        return compiled.is_self_contained and not is_small(max(sizes))

    def _observe(
        self, allocator: Allocator, compiled: CompiledTrace, sizes: Sizes
    ) -> _Outcome | None:
        """Run the whole span, and return its outcome if it leaves the large pools as they were."""
        executor, start, peak = self._executor, allocator.allocated, allocator.peak_allocated
        allocator.peak_allocated = start
        try:
            executor.run(sizes)
            rise = allocator.peak_allocated - start
        finally:
            allocator.peak_allocated = max(allocator.peak_allocated, peak)
        leaves_large = any(not is_small(sizes[column]) for column in compiled.surviving_columns)
        if leaves_large or allocator.resizes != self._state[1]:
            return None
        return _Outcome(compiled.small_rows(sizes), rise, _Compressed(executor.block_sizes))

    def _repeat(self, allocator: Allocator, outcome: _Outcome, sizes: Sizes) -> None:
        executor, start, peak = self._executor, allocator.allocated, allocator.peak_allocated
        allocator.may_grow = False
        try:
            executor.run(sizes, outcome.small_rows)
        except MustGrow:  # That may fail or empty the cache, so the large blocks must be there.
            allocator.may_grow = True
            executor.undo()
            allocator.peak_allocated = peak
            executor.run(sizes)
            return
        allocator.may_grow = True
        allocator.peak_allocated = max(peak, start + outcome.rise)
        executor.block_sizes = outcome.block_sizes  # type: ignore[assignment]
        self.hits += 1
