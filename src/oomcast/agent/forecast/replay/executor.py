"""This module is the inner loop of replay, which feeds a trace's events to the allocators.

It is plain Python. Where a C compiler exists, `executor.pxd` gives it C types and it is compiled.
"""

from __future__ import annotations

from array import array
from collections.abc import Callable
from typing import Any

from oomcast.agent.forecast.model import trace
from oomcast.agent.forecast.replay import compiled_trace
from oomcast.agent.virtual_gpu.journal import Allocation
from oomcast.common.allocator import blocks, core

# These are assigned, not imported, so that `executor.pxd` can make them C variables.
ALLOCATE_SLOT = trace.ALLOCATE_SLOT
FREE_SLOT = trace.FREE_SLOT
RECORD_SLOT_STREAM = trace.RECORD_SLOT_STREAM
FREE_SURVIVOR = trace.FREE_SURVIVOR
RECORD_SURVIVOR_STREAM = trace.RECORD_SURVIVOR_STREAM
WIDTH = compiled_trace.WIDTH


class TraceExecutor:
    """Runs compiled traces, one after another, against one allocator for each GPU.

    A span takes three calls: `load` its trace, `run` it with its sizes, and `unload` it. If `run`
    raises `OutOfMemory`, it can be called again, and goes on from the request that failed.

    The executor keeps the blocks that outlive a span in `survivors`, for later spans to free. After
    a span, `block_sizes` and `freed_survivors` say what it did, for `StepBreakdown`. Events such as
    `empty_cache` are passed to `call`, with the journal's code and subject.
    """

    def __init__(self, allocators: list[core.Allocator], call: Callable[[int, Any], None]) -> None:
        self.allocators = allocators
        self.survivors: list[list[tuple[blocks.Block, Allocation]]] = []  # a queue for each key
        self.caps: list[int] = []  # how long each queue may get
        self.slots: list[blocks.Block | None] = []  # of the loaded span; all empty between spans
        self._call = call
        self.row = 0  # the next row to run; after an `OutOfMemory`, the row that raised it

    def load(self, compiled: compiled_trace.CompiledTrace) -> None:
        """Get ready to run a span from its first row."""
        self._compiled = compiled
        self.slots += [None] * (len(compiled.allocations) - len(self.slots))
        self.freed_survivors: list[tuple[int, int, Allocation]] = []  # row, size, survivor
        self.row = 0

    def run(self, column_sizes: compiled_trace.Sizes) -> None:
        """Run the rest of the loaded span."""
        if self.row == 0:
            self.block_sizes = array("q", [0]) * len(self._compiled.allocations)  # by slot
        # Cython types only locals, so everything that the loop reads is copied into one.
        code, sizes, block_sizes = self._compiled.code, column_sizes, self.block_sizes
        slots, allocators = self.slots, self.allocators
        at, end = self.row * WIDTH, len(code)
        try:
            while at < end:
                action, slot = code[at], code[at + 1]
                if action == ALLOCATE_SLOT:
                    if sizes[code[at + 3]]:  # A size of 0 is no request.
                        allocator = allocators[code[at + 2]]
                        taken = allocator.take(sizes[code[at + 3]], code[at + 4])
                        slots[slot], block_sizes[slot] = taken, taken.size
                elif action in (FREE_SLOT, RECORD_SLOT_STREAM):
                    block, allocator = slots[slot], allocators[code[at + 2]]
                    if block is not None and action == FREE_SLOT:
                        slots[slot] = None
                        allocator.give(block)
                    elif block is not None:
                        allocator.share(block, code[at + 4])
                elif action == FREE_SURVIVOR:
                    self._free_survivors(at // WIDTH, slot, code[at + 3], code[at + 4])
                elif action == RECORD_SURVIVOR_STREAM:
                    self._record_survivor_stream(slot, code[at + 3], code[at + 4])
                else:
                    self._call(*self._compiled.calls[slot])
                at += WIDTH
        finally:
            self.row = at // WIDTH

    def skip_to_end(self, block_sizes: array[int]) -> None:
        """In place of `run`, for a caller that has put the span's survivors into `slots`."""
        self.block_sizes, self.row = block_sizes, len(self._compiled.code) // WIDTH

    def unload(self) -> None:
        """Move the span's surviving blocks to their queues, and free any beyond a queue's cap."""
        allocations = self._compiled.allocations
        for slot, key in self._compiled.survivors:
            block, self.slots[slot] = self.slots[slot], None
            if block is not None:
                queue = self.survivors[key]
                queue.append((block, allocations[slot]))
                if len(queue) > self.caps[key]:
                    self._free_survivors(self.row, key, 0, self.caps[key])

    def _free_survivors(self, row: int, key: int, older: int, newer: int) -> None:
        """Free all of a key's survivors but the `older` oldest and the `newer` newest."""
        queue = self.survivors[key]
        while len(queue) > older + newer:
            block, allocation = queue.pop(older)
            self.freed_survivors.append((row, block.size, allocation))
            allocator = self.allocators[allocation.gpu]
            allocator.give(block)

    def _record_survivor_stream(self, key: int, older: int, stream: int) -> None:
        for block, allocation in self.survivors[key][older : older + 1]:
            allocator = self.allocators[allocation.gpu]
            allocator.share(block, stream)
