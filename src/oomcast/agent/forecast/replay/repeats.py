"""This module spares the allocator the spans that cached blocks can serve.

Such a span is played on a flat copy of the cache, and only the blocks that outlive it are then
taken from the allocator. Most spans free all the large blocks that they take, and so leave that
pool as they found it. If the same sizes meet the same pool again, they would get the same blocks,
so they are left out. Small requests are always played, since the last batch's tensors lie among
them and differ from step to step.
"""

from __future__ import annotations

import functools

from oomcast.agent.forecast.replay.cache_copy import CacheCopy
from oomcast.agent.forecast.replay.compiled_trace import CompiledTrace, Sizes
from oomcast.agent.forecast.replay.executor import TraceExecutor
from oomcast.common.allocator import Allocator, CachedBlocks

MIN_ALLOCATIONS = 256  # in a span. A shorter one is replayed as quickly as the cache is copied.
MAX_KNOWN = 8192  # batches


class _Span:
    """One span, with the cache as it finds it. Indexing it gives the size of a slot's block.

    Those sizes are read only for the few stages that a report shows, so it is played again then.
    """

    def __init__(self, compiled: CompiledTrace, sizes: Sizes, allocator: Allocator) -> None:
        self.compiled, self.rounded = compiled, allocator.rounded(sizes)
        self.small, self.large = allocator.cached_blocks(True), allocator.cached_blocks(False)

    def play(self, copy: CacheCopy, small_only: bool = False) -> int:
        compiled, slots = self.compiled, len(self.compiled.allocations)
        copy.small.load(self.small, slots)
        if small_only:
            return copy.play(compiled.small_rows(self.rounded), self.rounded, slots)
        copy.large.load(self.large, slots)
        return copy.play(compiled.code, self.rounded, slots)

    @functools.cached_property
    def _block_sizes(self) -> Sizes:
        self.play(copy := CacheCopy())
        return copy.block_sizes

    def __getitem__(self, slot: int) -> int:
        return self._block_sizes[slot]


class RepeatedSpans:
    """Runs spans on an executor, to the same effect as its own `run`."""

    def __init__(self, executor: TraceExecutor) -> None:
        self.played = self.hits = 0  # spans on the copy, and those with no large request
        self._executor, self._copy = executor, CacheCopy()
        self._large: CachedBlocks | None = None
        # With the large pool as in `_large`, how far the allocated memory rose in each span.
        self._rises: dict[tuple[CompiledTrace, bytes], int] = {}

    def run(self, compiled: CompiledTrace, sizes: Sizes) -> None:
        """Run the span that the executor has loaded."""
        allocators = self._executor.allocators
        is_worth_it = len(compiled.allocations) >= MIN_ALLOCATIONS and len(allocators) == 1
        applies = is_worth_it and compiled.is_self_contained and allocators[0].is_best_fit
        if not (applies and self._play(_Span(compiled, sizes, allocators[0]), allocators[0])):
            self._executor.run(sizes)

    def _play(self, span: _Span, allocator: Allocator) -> bool:
        """Return False, with nothing changed, if the cache cannot serve the span."""
        executor, copy, start = self._executor, self._copy, allocator.allocated
        if not span.large.is_like(self._large) or len(self._rises) >= MAX_KNOWN:
            self._large, self._rises = span.large, {}
        key = span.compiled, span.rounded.tobytes()
        is_known = key in self._rises
        rise = span.play(copy, small_only=is_known)
        if rise < 0:
            return False
        copy.small.commit(allocator, span.small, executor.slots)
        if is_known:
            rise = self._rises[key]
        elif not copy.large.commit(allocator, span.large, executor.slots):
            self._rises[key] = rise
        allocator.peak_allocated = max(allocator.peak_allocated, start + rise)
        executor.skip_to_end(span)  # type: ignore[arg-type]
        self.played, self.hits = self.played + 1, self.hits + is_known
        return True
