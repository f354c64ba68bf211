"""Rough arithmetic on a forecast's breakdown. It only chooses what to forecast next."""

from __future__ import annotations

from oomcast.common.capture.memory import Timeline
from oomcast.common.terms import KINDS
from oomcast.frontend.plan.verdict import Result

View = dict[str, float]  # bytes by kind, at one moment
STATE = ("weights", "gradients", "optimizer")
TRANSIENT = ("activations", "attention", "logits")


def views(result: Result) -> list[View]:
    """The moments that could be the peak after a change: the peak now, and each kind's own."""
    usage = result.fullest
    assert usage is not None
    found = [usage.peak.breakdown if usage.peak else {"activations": usage.needed_allocated}]
    for timeline in [t for t in result.capture.all(Timeline) if t.gpu == usage.gpu][-1:]:
        points = [
            dict(zip(timeline.series, sizes, strict=True))
            for sizes in zip(*timeline.series.values(), strict=False)
        ]
        found += [max(points, key=lambda p: (p.get(k, 0), total(p))) for k in KINDS if points]
    return [{kind: float(view.get(kind, 0)) for kind in KINDS} for view in found]


def total(view: dict[str, float] | dict[str, int]) -> float:
    return sum(view.values())


def scaled(view: View, **factors: float) -> View:
    return {kind: size * factors.get(kind, 1.0) for kind, size in view.items()}


def with_rows(view: View, ratio: float) -> View:
    return scaled(view, **dict.fromkeys(TRANSIENT, ratio))


def with_length(view: View, ratio: float) -> View:
    return scaled(view, activations=ratio, logits=ratio, attention=ratio**2)
