"""What is known about one failure, whether from a forecast, a run, a snapshot or a log."""

from __future__ import annotations

from dataclasses import dataclass, field

from oomcast.common.messages.text import Text


@dataclass
class Evidence:
    """Sizes are bytes on the failing GPU. What is unknown stays 0 or None, and proves nothing."""

    measured: bool = True  # False for a log, whose figures are partly estimates
    limit: int = 0  # the most that PyTorch could reserve
    phase: str | None = None  # setup, forward, backward, optimizer, evaluation, checkpoint
    step: int | None = None
    requested: int = 0
    allocated: int = 0
    reserved: int = 0
    elsewhere: int = 0  # held by other processes
    weights: int = 0
    state: int = 0  # gradients and optimizer state
    building_state: bool = False  # set-up had got as far as those
    step_needs: int = 0  # the failing step's peak, had there been no limit
    typical_needs: int = 0
    length: int = 0
    typical_length: int = 0
    growth: int = 0  # what survives each step
    growing: str | None = None  # who holds it, or the line that made it
    transient: dict[str, int] = field(default_factory=dict)  # the most of each passing kind
    parallelism: str = "single"
    other_gpus: list[int] = field(default_factory=list)  # what each of them needs
    sources: dict[str, Text] = field(default_factory=dict)  # where a field above was read

    @property
    def resident(self) -> int:
        return self.weights + self.state
