"""One thing that could be changed in a job."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from oomcast.common.catalog.settings import Changes
from oomcast.common.messages.text import Text
from oomcast.frontend.plan.estimate import View
from oomcast.frontend.plan.verdict import Result

SAME, NUMERICS, WEIGHTING, METHOD, DATA = 0, 1, 2, 3, 4  # how far the training is changed


@dataclass(frozen=True)
class Remedy:
    name: str  # a fix holds at most one remedy of each name
    title: Text
    changes: Changes
    effect: Callable[[View], View]
    slowdown: float = 1.0
    harm: int = SAME
    caveat: Text | None = None
    more_gpus: bool = False

    @property
    def effort(self) -> float:
        """Each edit weighs like a little slowdown, and one that takes a new package like more."""
        return 1.25 if self.caveat and self.caveat.id == "fixes.needs" else 1.1


Remedies = Iterator[Remedy]


def has_trainer(result: Result) -> bool:
    return result.setup.framework != "plain"
