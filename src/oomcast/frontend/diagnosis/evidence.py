"""The figures that are known about one failure, from a forecast, a run, a snapshot or a log."""

from __future__ import annotations

from dataclasses import dataclass, field

from oomcast.common.messages.text import Text
from oomcast.common.terms import Phase


@dataclass
class Evidence:
    """The input of the rules. Sizes are bytes on the failing GPU.

    A figure that is unknown stays 0 or None, and proves nothing.
    """

    measured: bool = True  # False for a log, whose figures are partly estimates
    limit: int = 0  # the most that PyTorch could reserve
    phase: Phase | None = None
    step: int | None = None
    requested: int = 0
    allocated: int = 0
    reserved: int = 0
    elsewhere: int = 0  # held by other processes
    weights: int = 0
    state: int = 0  # gradients and optimizer state
    building_state: bool = False  # set-up had begun to allocate those
    step_needs: int = 0  # the failing step's peak, had there been no limit
    typical_needs: int = 0
    length: int = 0
    typical_length: int = 0
    growth: int = 0  # what survives each step
    growing: str | None = None  # who holds it, or the line that made it
    transient: dict[str, int] = field(default_factory=dict)  # the peak of each transient kind
    parallelism: str = "single"
    other_gpus: list[int] = field(default_factory=list)  # what each of them needs
    sources: dict[str, Text] = field(default_factory=dict)  # where a field above was read

    @property
    def resident(self) -> int:
        """The memory that stays from step to step: weights, gradients and optimizer state."""
        return self.weights + self.state
