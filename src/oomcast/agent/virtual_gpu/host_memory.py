"""Counts the host RAM that a real run would spend on the tensors that are fake here."""

from __future__ import annotations

import os

from torch.optim.optimizer import register_optimizer_step_post_hook

from oomcast.agent.virtual_gpu.machine import machine
from oomcast.common.capture.job import HostMemory

MIN_COUNTED_BYTES = 2**16  # A smaller tensor is not worth counting.
MIN_REPORTED_GROWTH = 1.002  # A peak is written again once it has grown by this factor.


class HostMemoryCounter:
    """Keeps a running total of host tensors, and writes its peaks to the capture.

    There is one peak each for loading, training and saving.
    """

    def __init__(self) -> None:
        self._held = 0
        self._peaks = HostMemory()

    def take(self, size: int, op: str) -> int:
        """Count `size` more bytes, made by `op`. Returns this rank's share, to pass to `give`."""
        if op == "load":  # The ranks of a node share the pages of a memory-mapped checkpoint.
            size //= int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        self._held += size
        peaks, phase = self._peaks, machine.journal.phase
        field = {"setup": "loading", "checkpoint": "saving"}.get(phase, "training")
        if self._held > MIN_REPORTED_GROWTH * getattr(peaks, field):
            setattr(peaks, field, self._held)
            machine.write(peaks)
        return size

    def give(self, size: int) -> None:
        self._held -= size


ram = HostMemoryCounter()


def install() -> None:
    """Update the peak at each optimizer step, so that offloaded weights count for training."""

    def after_step(*_: object) -> None:
        ram.take(0, "")

    register_optimizer_step_post_hook(after_step)
