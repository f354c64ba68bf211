"""The inner loop of replay. This is plain Python; `player.pxd` gives it C types."""

from __future__ import annotations

from array import array
from collections.abc import Callable
from typing import Any

from oomcast.agent.forecast.model import trace
from oomcast.agent.forecast.replay import compiled_trace
from oomcast.agent.virtual_gpu.journal import Allocation
from oomcast.common.allocator import blocks, core

TAKE, GIVE, SHARE = trace.TAKE, trace.GIVE, trace.SHARE
DROP, SHARE_KEPT, WIDTH = trace.DROP, trace.SHARE_KEPT, compiled_trace.WIDTH


class Player:
    """Plays a tape in three calls: `load`, `run` (again, to go on after a failure), `unload`."""

    def __init__(self, allocators: list[core.Allocator], call: Callable[[int, Any], None]) -> None:
        self.allocators = allocators
        self.kept: list[list[tuple[Any, Allocation]]] = []  # survivors' blocks, by key
        self.caps: list[int] = []
        self._call = call
        self.row = 0

    def load(self, piece: compiled_trace.Tape) -> None:
        self._tape = piece
        self._slots: list[blocks.Block | None] = [None] * len(piece.allocations)
        self.granted = array("q", bytes(8 * len(piece.allocations)))  # block sizes, by slot
        self.dropped: list[tuple[int, int, Allocation]] = []  # row, size, survivor
        self.row = 0

    def run(self, column_sizes: Any) -> None:
        code, sizes, granted = self._tape.code, column_sizes, self.granted
        slots, allocators = self._slots, self.allocators
        at, end = self.row * WIDTH, len(code)
        try:
            while at < end:
                action, slot = code[at], code[at + 1]
                if action == TAKE:
                    if sizes[code[at + 3]]:
                        allocator = allocators[code[at + 2]]
                        taken = allocator.take(sizes[code[at + 3]], code[at + 4])
                        slots[slot], granted[slot] = taken, taken.size
                elif action in (GIVE, SHARE):
                    block, allocator = slots[slot], allocators[code[at + 2]]
                    if block is not None and action == GIVE:
                        slots[slot] = None
                        allocator.give(block)
                    elif block is not None:
                        allocator.share(block, code[at + 4])
                elif action == DROP:
                    self._drop(at // WIDTH, slot, code[at + 3], code[at + 4])
                elif action == SHARE_KEPT:
                    self._share(slot, code[at + 3], code[at + 4])
                else:
                    self._call(*self._tape.calls[slot])
                at += WIDTH
        finally:
            self.row = at // WIDTH

    def unload(self) -> None:
        allocations = self._tape.allocations
        for slot, key in self._tape.survivors:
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
