"""What the rules about fixes know of a job, whether that came from a forecast or from a log."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from oomcast.common.terms import TraitId


@dataclass(frozen=True)
class JobFacts:
    """A job as it is before any fix. Each default is what is assumed when nothing is known."""

    # The values that it runs with, by the names in `SETTINGS`. Those not known are left out.
    settings: Mapping[str, Any] = field(default_factory=dict)
    complete: bool = False  # all of its settings were seen, so one that is left out is off
    has_trainer: bool = False  # it uses transformers' Trainer, by itself or in a framework
    trains_all_weights: bool = True  # and not only adapters
    counts_items: bool = False  # `num_items_in_batch` was seen to reach the loss
    traits: frozenset[TraitId] = frozenset()
    step_lengths: Sequence[int] = ()  # of each step's longest batch, in tokens

    gpus: int = 1
    parallelism: str = ""  # as `Setup.parallelism` spells it; a log does not show it
    deepspeed: bool = False
    fsdp: bool = False
    supports_bf16: bool = True
    supports_sdpa: bool = True

    def get(self, setting: str) -> Any:
        """Return the value of a setting, or None if it is off or not known."""
        return self.settings.get(setting)
