"""Decides whether the real run will meet its batches in the order that the dry run did."""

from __future__ import annotations

import torch

from oomcast.agent.forecast.data.prefetch import Prefetcher
from oomcast.agent.forecast.record.scheduler import MicroBatchScheduler

# These shuffle by a seed of their own, or not at all.
SELF_CONTAINED = ("SequentialSampler", "DistributedSampler", "SeedableRandomSampler")
SHUFFLERS = ("RandomSampler", "GroupedSampler")


class BatchOrder:
    """Tracks whether the real run will have the same order of batches as the dry run.

    It will not if a sampler shuffles with torch's global generator, and either the script sets no
    seed or a skipped call would have drawn from that generator.
    """

    def __init__(self, scheduler: MicroBatchScheduler) -> None:
        self.known = True
        self.shuffles = False  # A sampler draws from torch's global CPU generator.
        self._recorder = scheduler.recorder
        self._unseeded = torch.initial_seed()  # what the seed is until the script sets one
        scheduler.on_new_epoch.append(self._epoch_began)

    def _epoch_began(self, prefetcher: Prefetcher) -> None:
        if any(map(_draws_from_torch, prefetcher.samplers)):
            self.shuffles = True
            seeded = torch.initial_seed() != self._unseeded
            self.known &= seeded and not self._recorder.skipped_randomness


def _draws_from_torch(sampler: object) -> bool:
    names = [kind.__name__ for kind in type(sampler).__mro__]
    if any(name in SELF_CONTAINED for name in names) or getattr(sampler, "generator", None):
        return False
    return any(name.endswith(SHUFFLERS) for name in names)
