"""The capture's records of what the guard did and what the monitor saw. Steps count from 1."""

from __future__ import annotations

from dataclasses import dataclass, field

from oomcast.common.messages.text import Text
from oomcast.common.terms import GrowthKind, GuardEventKind


@dataclass
class GuardEvent:
    """Something that the guard did, which the user is told as it happens."""

    kind: GuardEventKind
    text: Text
    step: int = 0
    rank: int = 0
    rows: list[int] = field(default_factory=list)  # indices into the dataset
    out_of_memory: bool = False  # the job was "stopped" by a lack of memory, not by another error


@dataclass
class GuardTotals:
    """One rank's counts: the steps that used each technique, and the events of other kinds.

    It is written again as the job goes on, and the last one of each rank counts.
    """

    rank: int
    steps: int
    counts: dict[str, int] = field(default_factory=dict)


@dataclass
class Growth:
    """The monitor's explanation of why a real run's memory grows."""

    kind: GrowthKind
    text: Text
    step: int = 0
    gpu: int = 0
