"""Records of what the guard did, and of what watching found. Steps count from 1."""

from __future__ import annotations

from dataclasses import dataclass, field

from oomcast.common.messages.text import Text


@dataclass
class GuardEvent:
    """Something that the person is told as it happens.

    `kind` is a means at its first use (expandable, chunked, split, cached, fused, recompute,
    offload, evaluation, host), or one of: redo, whole, refused,
    skipped, saved, stopped, aside, fault.
    """

    kind: str
    text: Text
    step: int = 0
    rank: int = 0
    rows: list[int] = field(default_factory=list)  # indices into the dataset


@dataclass
class GuardTotals:
    """In how many steps each means was used, and the redos. The last one of each rank counts."""

    rank: int
    steps: int
    counts: dict[str, int] = field(default_factory=dict)


@dataclass
class Growth:
    """Why a real run's memory grows: a `leak`, a `long-batch`, or only `cache`."""

    kind: str
    text: Text
    step: int = 0
    gpu: int = 0
