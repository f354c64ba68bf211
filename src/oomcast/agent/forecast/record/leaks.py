"""Watches executed steps for tensors that pile up, and finds what holds them."""

from __future__ import annotations

import gc

import torch

from oomcast.agent.forecast.record import owners
from oomcast.agent.forecast.record.spans import SpanRecorder
from oomcast.agent.forecast.replay.breakdown import describe
from oomcast.agent.forecast.replay.summary import SLIGHT_LEAK, Suspect
from oomcast.agent.observe import holders
from oomcast.agent.virtual_gpu.journal import Allocation
from oomcast.agent.virtual_gpu.tensor import storage_info


class LeakDetector:
    """Finds allocations of which each executed step leaves one more behind.

    The trace builder keeps a queue of live allocations for each place in the code. A queue that
    keeps growing is a suspect.
    """

    def __init__(self, recorder: SpanRecorder) -> None:
        self.suspects: list[Suspect] = []  # growing now
        self.earlier: list[Suspect] = []  # the latest suspects, even if they have been freed since
        self._recorder, self._builder = recorder, recorder.builder
        self._watched: list[int] = []
        self._found: dict[int, Suspect] = {}
        self._version = -1
        recorder.on_relearn.append(self._start_afresh)

    def _start_afresh(self) -> None:
        self.suspects, self._watched = [], []

    def look(self) -> None:
        """Update the suspects from the steps that have been executed since the last look."""
        builder = self._builder
        if self._version == builder.version:
            return
        self._version = builder.version
        growing = self._material(builder.growing())
        for key in {builder.queues[key][-1].gpu: key for key in growing}.values():
            if key not in self._found:
                self._found[key] = self._examine(key)
        growing = [key for key in growing if key not in builder.bounded]
        self.suspects = [self._found[key] for key in reversed(growing) if key in self._found]
        self.earlier = self.suspects or self.earlier
        self._watched = self._watched or growing[-1:]

    def starved(self) -> bool:
        """Whether a step must be executed to put a real tensor into a growing list again.

        A job may clear such a list now and then. If it holds only replayed tensors, we would not
        see that.
        """
        return any(not self._builder.queues[key] for key in self._watched)

    def _material(self, keys: list[int]) -> list[int]:
        """Sort the keys of growing queues by the size of their latest tensor, smallest first.

        Returns none if together those tensors are too small to count as a leak.
        """
        sizes = {key: self._builder.queues[key][-1].size for key in keys}
        return sorted(keys, key=sizes.__getitem__) if sum(sizes.values()) >= SLIGHT_LEAK else []

    def _examine(self, key: int) -> Suspect:
        """Find what holds the tensors of a queue. A deque with a `maxlen` bounds its growth."""
        queue = self._builder.queues[key]
        holder = holders.holder_of(_tensors_on(queue[1]))
        if holder and holder.capacity:
            self._builder.bound(key, holder.capacity + 1)
        tensor = describe(queue[-1], owners.kind_of)
        return Suspect(
            queue[-1].gpu, tensor, holder.name if holder else None, self._recorder.regime_began
        )


def _tensors_on(allocation: Allocation) -> list[object]:
    tensors = (each for each in gc.get_objects() if type(each) is torch.Tensor)
    return [
        t for t in tensors if (info := storage_info.info_of(t)) and info.allocation is allocation
    ]
