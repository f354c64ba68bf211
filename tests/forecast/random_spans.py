"""Replays a random span again and again, at changing sizes. It needs only the standard library."""

import random
from array import array

from oomcast.agent.forecast.model.trace import TraceBuilder
from oomcast.agent.forecast.replay.compiled_trace import CompiledTrace
from oomcast.agent.forecast.replay.executor import TraceExecutor
from oomcast.agent.forecast.replay.repeats import RepeatedSpans
from oomcast.agent.virtual_gpu.journal import ALLOCATE, FREE, Allocation
from oomcast.common.allocator import Allocator, OutOfMemory, Settings

COLUMNS = 8
SURVIVORS = 5
KEPT = 12  # of the tensors that are left between the spans


def random_span(draw):
    """Returns a span that frees all that it takes, but for a few tensors of column 0."""
    events, alive, columns = [], [], []
    for turn in range(300):
        if turn % (300 // SURVIVORS) == 7:
            events.append((ALLOCATE, Allocation(0, 1)))
            columns.append(0)
        alive.append(Allocation(0, 1))
        columns.append(draw.randrange(1, COLUMNS))
        events.append((ALLOCATE, alive[-1]))
        while alive and draw.random() < 0.48:
            events.append((FREE, alive.pop(draw.randrange(len(alive)))))
    events += [(FREE, made) for made in alive]
    return CompiledTrace(TraceBuilder().record(events), columns)


def replay(seed, settings, capacity, shortcut):
    """Returns what was measured after each span, and what took the shortcut."""
    draw, allocator = random.Random(seed), Allocator(Settings.parse(settings), capacity)
    executor = TraceExecutor([allocator], None)
    executor.survivors, executor.caps = [[] for _ in range(SURVIVORS)], [2] * SURVIVORS
    repeats, span, kept, measured = RepeatedSpans(executor), random_span(draw), [], []
    widths = [1, *(int(2 ** draw.uniform(6, 17)) for _ in range(COLUMNS - 1))]
    for _ in range(400):
        length = draw.choice([40, 90, 200, 200, 333])
        sizes = array("q", [width * length for width in widths])
        if draw.random() < 0.02:
            sizes[0] = 2**22  # Now and then it leaves large tensors.
        if draw.random() < 0.1:
            sizes[1] = 0  # A kernel may ask for nothing.
        allocator.reset_peaks()
        executor.load(span)
        try:
            repeats.run(span, sizes) if shortcut else executor.run(sizes)
        except OutOfMemory as error:
            measured.append((executor.row, error.requested, allocator.peak_allocated))
            allocator.capacity = 2**50
            executor.run(sizes)
        executor.unload()
        peaks = allocator.peak_allocated, allocator.peak_reserved
        block_sizes = [executor.block_sizes[slot] for slot in range(len(span.allocations))]
        cache = [allocator.cached_blocks(small).layout for small in (True, False)]
        left = [block.address for queue in executor.survivors for block, _ in queue]
        levels = allocator.allocated, allocator.reserved, allocator.retries
        measured.append((*peaks, *levels, block_sizes, cache, left))
        if allocator.reserved + 2**21 <= allocator.capacity:  # Small tensors pile up meanwhile.
            kept.append(allocator.malloc(draw.randrange(1, 2**20)))
        if len(kept) > KEPT and draw.random() < 0.7:
            allocator.free(kept.pop(draw.randrange(KEPT)))
    return measured, repeats
