"""Exports a capture in PyTorch's snapshot format, which https://pytorch.org/memory_viz opens.

A capture keeps the deciding step as bytes by kind at sampled points, and not tensor by tensor. So
each rise of a kind is one block here, and the kind stands where PyTorch puts a stack.
"""

from __future__ import annotations

import pickle
from typing import Any

from oomcast.common.capture.memory import Timeline
from oomcast.common.errors import InputError
from oomcast.common.messages.text import text
from oomcast.frontend.plan.verdict import Result

Record = dict[str, Any]
ALIGNMENT = 2**21


def to_snapshot(result: Result) -> bytes:
    timelines = {line.gpu: line for line in result.capture.all(Timeline) if line.phases}
    if not timelines:
        raise InputError(text("report.no_timeline"))
    traces = [_GpuTrace(gpu) for gpu in range(max(timelines) + 1)]
    limits = {usage.gpu: usage.limit for usage in result.usages}
    for gpu, timeline in timelines.items():
        traces[gpu].play(timeline, limits.get(gpu, 0))
    snapshot = {
        "segments": [segment for gpu_trace in traces for segment in gpu_trace.segments()],
        "device_traces": [gpu_trace.trace for gpu_trace in traces],
    }
    return pickle.dumps(snapshot, protocol=4)


class _GpuTrace:
    """Builds one GPU's events. Each kind is a stack of blocks, each in a segment of its own."""

    def __init__(self, gpu: int) -> None:
        self.gpu, self.trace = gpu, list[Record]()
        self._stacks: dict[str, list[Record]] = {}
        self._held: dict[str, int] = {}
        self._address = (gpu + 1) << 46

    def play(self, timeline: Timeline, limit: int) -> None:
        for phase, *sizes in zip(timeline.phases, *timeline.series.values(), strict=False):
            wanted = dict(zip(timeline.series, sizes, strict=True))
            for kind, size in wanted.items():  # frees come first, so that no peak is invented
                while self._held.get(kind, 0) > size:
                    self._free(kind)
            for kind, size in wanted.items():
                if (rise := size - self._held.get(kind, 0)) > 0:
                    frames = [{"filename": kind, "line": timeline.step, "name": phase}]
                    if 0 < limit < (used := sum(self._held.values())) + rise:
                        failure = {"size": rise, "device_free": limit - used, "frames": frames}
                        self._log("oom", failure)
                        limit = 0  # what follows is what the step would have needed
                    self._allocate(kind, rise, frames)

    def _log(self, action: str, block: Record) -> None:
        self.trace.append({"action": action, "stream": 0, "time_us": len(self.trace), **block})

    def _allocate(self, kind: str, size: int, frames: list[Record]) -> None:
        block = {"addr": self._address, "size": size, "frames": frames}
        self._address += (size // ALIGNMENT + 2) * ALIGNMENT
        self._stacks.setdefault(kind, []).append(block)
        self._held[kind] = self._held.get(kind, 0) + size
        for action in ("segment_alloc", "alloc"):
            self._log(action, block)

    def _free(self, kind: str) -> None:
        block = self._stacks[kind].pop()
        self._held[kind] -= block["size"]
        for action in ("free_requested", "free_completed", "segment_free"):
            self._log(action, block)

    def segments(self) -> list[Record]:
        return [self._segment(block) for stack in self._stacks.values() for block in stack]

    def _segment(self, block: Record) -> Record:
        size = block["size"]
        place = {"address": block["addr"], "requested_size": size, "frames": block["frames"]}
        return {
            **place,
            **dict.fromkeys(("total_size", "allocated_size", "active_size"), size),
            "device": self.gpu,
            "stream": 0,
            "segment_type": "large",
            "segment_pool_id": (0, 0),
            "is_expandable": False,
            "blocks": [{**place, "size": size, "state": "active_allocated"}],
        }
