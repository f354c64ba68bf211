"""The inner loop of replay. This is plain Python; `player.pxd` gives it C types."""

from __future__ import annotations

from array import array
from collections.abc import Callable
from typing import Any

from oomcast.agent.forecast.model import trace
from oomcast.agent.forecast.replay import compiled_trace
from oomcast.agent.virtual_gpu.journal import Allocation
from oomcast.common.allocator import blocks, core

MALLOC, RELEASE, RECORD_STREAM_USE = trace.MALLOC, trace.RELEASE, trace.RECORD_STREAM_USE
RELEASE_CARRIED, RECORD_CARRIED_STREAM_USE, WIDTH = (
    trace.RELEASE_CARRIED,
    trace.RECORD_CARRIED_STREAM_USE,
    compiled_trace.WIDTH,
)


class TraceExecutor:
    """Plays a tape in three calls: `load`, `run` (again, to go on after a failure), `unload`."""

    def __init__(self, allocators: list[core.Allocator], call: Callable[[int, Any], None]) -> None:
        self.allocators = allocators
        self.kept: list[list[tuple[Any, Allocation]]] = []  # survivors' blocks, by key
        self.caps: list[int] = []
        self._call = call
        self.row = 0

    def load(self, span: compiled_trace.CompiledTrace) -> None:
        self._compiled = span
        self._slots: list[blocks.Block | None] = [None] * len(span.allocations)
        self.granted = array("q", bytes(8 * len(span.allocations)))  # block sizes, by slot
        self.dropped: list[tuple[int, int, Allocation]] = []  # row, size, survivor
        self.row = 0

    def run(self, column_sizes: Any) -> None:
        code, sizes, granted = self._compiled.code, column_sizes, self.granted
        slots, allocators = self._slots, self.allocators
        at, end = self.row * WIDTH, len(code)
        try:
            while at < end:
                action, slot = code[at], code[at + 1]
                if action == MALLOC:
                    if sizes[code[at + 3]]:
                        allocator = allocators[code[at + 2]]
                        taken = allocator.take(sizes[code[at + 3]], code[at + 4])
                        slots[slot], granted[slot] = taken, taken.size
                elif action in (RELEASE, RECORD_STREAM_USE):
                    block, allocator = slots[slot], allocators[code[at + 2]]
                    if block is not None and action == RELEASE:
                        slots[slot] = None
                        allocator.give(block)
                    elif block is not None:
                        allocator.share(block, code[at + 4])
                elif action == RELEASE_CARRIED:
                    self._drop(at // WIDTH, slot, code[at + 3], code[at + 4])
                elif action == RECORD_CARRIED_STREAM_USE:
                    self._share(slot, code[at + 3], code[at + 4])
                else:
                    self._call(*self._compiled.calls[slot])
                at += WIDTH
        finally:
            self.row = at // WIDTH

    def unload(self) -> None:
        allocations = self._compiled.allocations
        for slot, key in self._compiled.survivors:
            if self._slots[slot] is not None:
                self.kept[key].append((self._slots[slot], allocations[slot]))
                self._drop(self.row, key, 0, self.caps[key])

    def _drop(self, row: int, key: int, older: int, newer: int) -> None:
        queue = self.kept[key]
        while len(queue) > older + newer:
            block, allocation = queue.pop(older)
            self.dropped.append((row, block.size, allocation))
            allocator = self.allocators[allocation.gpu]
            allocator.give(block)

    def _share(self, key: int, older: int, stream: int) -> None:
        for block, allocation in self.kept[key][older : older + 1]:
            allocator = self.allocators[allocation.gpu]
            allocator.share(block, stream)
