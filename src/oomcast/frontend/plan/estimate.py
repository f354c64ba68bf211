"""Rough arithmetic on a forecast's memory by kind. It only chooses what to forecast next."""

from __future__ import annotations

from oomcast.common.capture.memory import Timeline
from oomcast.common.terms import KINDS
from oomcast.frontend.diagnosis.causes import TRANSIENT
from oomcast.frontend.plan.verdict import Result

Breakdown = dict[str, float]  # bytes by kind, at one moment
STATE = ("weights", "gradients", "optimizer")


def breakdowns(result: Result) -> list[Breakdown]:
    """Return the fullest GPU's memory at each moment that could be the peak after a change.

    The first is today's peak. The others are the moments at which each kind is at its largest.
    """
    usage = result.fullest
    assert usage is not None
    found = [usage.peak.breakdown if usage.peak else {"activations": usage.needed_allocated}]
    for timeline in [t for t in result.capture.all(Timeline) if t.gpu == usage.gpu][-1:]:
        points = [
            dict(zip(timeline.series, sizes, strict=True))
            for sizes in zip(*timeline.series.values(), strict=False)
        ]
        found += [max(points, key=lambda p: (p.get(k, 0), total(p))) for k in KINDS if points]
    return [{kind: float(memory.get(kind, 0)) for kind in KINDS} for memory in found]


def total(memory: dict[str, float] | dict[str, int]) -> float:
    return sum(memory.values())


def scaled(memory: Breakdown, **factors: float) -> Breakdown:
    """Multiply the memory of each kind that is named by its factor."""
    return {kind: size * factors.get(kind, 1.0) for kind, size in memory.items()}


def with_rows(memory: Breakdown, ratio: float) -> Breakdown:
    """Estimate the memory with `ratio` times as many rows in a micro-batch."""
    return scaled(memory, **dict.fromkeys(TRANSIENT, ratio))


def with_length(memory: Breakdown, ratio: float) -> Breakdown:
    """Estimate the memory with rows `ratio` times as long. Attention grows with the square."""
    return scaled(memory, activations=ratio, logits=ratio, attention=ratio**2)
