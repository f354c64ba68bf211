"""The RAM that a real run would spend on tensors that are fake here."""

from __future__ import annotations

import os

from torch.optim.optimizer import register_optimizer_step_post_hook

from oomcast.agent.virtual_gpu.machine import machine
from oomcast.common.capture.job import HostMemory

SMALLEST = 2**16  # bytes; less is not worth counting
NEWS = 1.002  # a peak is written again once it has grown by this factor


class Ram:
    def __init__(self) -> None:
        self._held = 0
        self._peaks = HostMemory()

    def take(self, size: int, op: str) -> int:
        """Returns this rank's share, for `give`."""
        if op == "load":  # a mapped checkpoint, whose pages the ranks of a node have in common
            size //= int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        self._held += size
        peaks, phase = self._peaks, machine.journal.phase
        field = {"setup": "loading", "checkpoint": "saving"}.get(phase, "training")
        if self._held > NEWS * getattr(peaks, field):
            setattr(peaks, field, self._held)
            machine.write(peaks)
        return size

    def give(self, size: int) -> None:
        self._held -= size


ram = Ram()


def install() -> None:
    """Offloaded weights count during training even if nothing is added to them."""
    register_optimizer_step_post_hook(lambda *_: ram.take(0, ""))
