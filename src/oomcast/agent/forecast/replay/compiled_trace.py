"""A trace flattened into integers, for the player's inner loop."""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Sequence
from typing import Any

from oomcast.agent.forecast.model.trace import (
    CALL,
    MALLOC,
    RECORD_STREAM_USE,
    RELEASE,
    AllocationTrace,
    CrossSpanEvent,
)

WIDTH = 5
Sizes = Sequence[int]  # an array("q")


class CompiledTrace:
    """Rows of `WIDTH` integers:

    TAKE slot gpu column stream, GIVE slot gpu, SHARE slot gpu 0 stream,
    DROP key 0 older newer, SHARE_KEPT key 0 older stream, CALL index.
    """

    def __init__(
        self,
        trace: AllocationTrace,
        columns: Sequence[int] | None = None,
        cross_events: Iterable[CrossSpanEvent] | None = None,
    ) -> None:
        self.allocations = trace.allocations
        self.survivors = trace.survivors
        self.calls: list[tuple[int, Any]] = []
        columns = columns or range(len(trace.allocations))
        rows = [self._row(columns, *event) for event in trace.events]
        ordered = sorted(
            trace.cross_events if cross_events is None else cross_events, key=lambda r: r.position
        )
        self.code = array("q")
        done = 0
        for position, code, key, older, newer in ordered:
            self.code.extend([number for row in rows[done:position] for number in row])
            self.code.extend((code, key, 0, older, newer))
            done = position
        self.code.extend([number for row in rows[done:] for number in row])

    def _row(self, columns: Sequence[int], code: int, slot: int, detail: Any) -> tuple[int, ...]:
        if code == CALL:
            self.calls.append((slot, detail))
            return CALL, len(self.calls) - 1, 0, 0, 0
        allocation = self.allocations[slot]
        if code == MALLOC:
            return MALLOC, slot, allocation.gpu, columns[slot], allocation.stream
        return (
            (RECORD_STREAM_USE, slot, allocation.gpu, 0, detail)
            if code == RECORD_STREAM_USE
            else (RELEASE, slot, allocation.gpu, 0, 0)
        )
