"""This module flattens a trace into an array of integers, for the inner loop of replay."""

from __future__ import annotations

import functools
from array import array
from collections.abc import Iterable, Sequence
from typing import TypeAlias

from oomcast.agent.forecast.model.trace import (
    ALLOCATE_SLOT,
    ALLOCATOR_CALL,
    FREE_SLOT,
    RECORD_SLOT_STREAM,
    AllocationTrace,
    CrossSpanEvent,
)
from oomcast.agent.virtual_gpu import journal
from oomcast.common.allocator.core import MAX_SMALL

WIDTH = 5  # integers in a row
GPU_AT = 2  # the place of the GPU in a slot's row
Sizes = Sequence[int]  # in bytes; always an array("q"), which compiled code reads directly
Code: TypeAlias = "array[int]"  # rows of 32-bit integers, so that a span's stay in the CPU's cache


class CompiledTrace:
    """A trace's events as one flat array, which `TraceExecutor` can run without touching objects.

    `code` has a row of `WIDTH` integers for each event, with the cross-span events merged in:

        ALLOCATE_SLOT           slot   gpu  column  stream
        FREE_SLOT               slot   gpu  0       0
        RECORD_SLOT_STREAM      slot   gpu  0       stream
        FREE_SURVIVOR           key    0    older   newer
        RECORD_SURVIVOR_STREAM  key    0    older   stream
        ALLOCATOR_CALL          index  0    0       0         (the index is into `calls`)

    It holds no sizes. An allocation names a column of the sizes that the executor is given, so one
    compiled trace serves every batch of a template. `columns` gives each slot's column, and by
    default each slot has its own. `cross_events`, if given, replace the trace's own.
    """

    def __init__(
        self,
        trace: AllocationTrace,
        columns: Sequence[int] | None = None,
        cross_events: Iterable[CrossSpanEvent] | None = None,
    ) -> None:
        self.allocations = trace.allocations
        self.survivors = trace.survivors
        self.calls: list[journal.Event] = []
        self._columns = columns or range(len(trace.allocations))
        self._small_rows: dict[tuple[bool, ...], Code] = {}
        own = self._rows(trace)
        if cross_events is None:
            cross_events = trace.cross_events
        ordered = sorted(cross_events, key=lambda event: event.position)
        self.code: Code = array("i")
        done = 0
        for position, code, key, older, newer in ordered:
            self.code += own[done * WIDTH : position * WIDTH]
            self.code.extend((code, key, 0, older, newer))
            done = position
        self.code += own[done * WIDTH :]

    @functools.cached_property
    def engine_columns(self) -> dict[int, str]:
        """The columns that hold a rollout engine's sizes, each with its name."""
        slots = enumerate(self.allocations)
        return {self._columns[slot]: made.op for slot, made in slots if made.kind == "engine"}

    @functools.cached_property
    def generates(self) -> bool:
        """Whether this span makes a rollout."""
        return any(made.phase == "generation" for made in self.allocations)

    @functools.cached_property
    def is_self_contained(self) -> bool:
        """Whether this span only takes blocks on the default stream, and frees only those."""
        plain = {ALLOCATE_SLOT, FREE_SLOT}.issuperset(self.code[::WIDTH])
        return plain and not any(made.stream for made in self.allocations)

    def small_rows(self, sizes: Sizes) -> Code:
        """Return the rows of a self-contained span's small requests, at these sizes."""
        small = tuple([size <= MAX_SMALL for size in sizes])
        if small not in self._small_rows:
            kept = [small[column] for column in self._columns]
            starts = (WIDTH * row for row, slot in enumerate(self.code[1::WIDTH]) if kept[slot])
            rows = self._small_rows[small] = array("i")
            for start in starts:
                rows += self.code[start : start + WIDTH]
        return self._small_rows[small]

    def _rows(self, trace: AllocationTrace) -> Code:
        numbers: list[int] = []
        allocations, columns = self.allocations, self._columns
        for code, slot, detail in trace.events:
            if code == FREE_SLOT:
                numbers += (code, slot, allocations[slot].gpu, 0, 0)
            elif code == ALLOCATE_SLOT:
                made = allocations[slot]
                numbers += (code, slot, made.gpu, columns[slot], made.stream)
            elif code == RECORD_SLOT_STREAM:
                numbers += (code, slot, allocations[slot].gpu, 0, detail)
            else:
                numbers += (ALLOCATOR_CALL, len(self.calls), 0, 0, 0)
                self.calls.append((slot, detail))
        return array("i", numbers)
