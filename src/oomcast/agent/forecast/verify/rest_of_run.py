"""Decides whether the steps that a forecast had no time for could be heavier than the others."""

from __future__ import annotations

from oomcast.agent.forecast.record.scheduler import MicroBatchScheduler
from oomcast.agent.forecast.replay.rank import Replay


class RestOfRun:
    """The steps after the one at which the time budget ran out.

    They cannot be heavier if nothing of the user's could change the job, and their data is known.
    """

    def __init__(self, scheduler: MicroBatchScheduler) -> None:
        self._scheduler = scheduler
        self._is_known = self._is_uniform = False

    def look(self) -> None:
        """Look at the job, at the moment when it is cut short."""
        scheduler, recorder = self._scheduler, self._scheduler.recorder
        trainer = recorder.tracker.trainer if recorder.tracker.in_trainer else None
        if trainer is None or trainer.has_own_code or scheduler.current is None:
            return
        if scheduler.irregular or scheduler.verifier.counters.found or scheduler.leaks.earlier:
            return
        coming, prefetcher = scheduler.coming(), scheduler.current.prefetcher
        assert prefetcher is not None
        batches = [batch for own in coming for batch in (own, *own.peers)]
        signatures = {*recorder.schedule.batches.signatures, *(b.signature for b in batches)}
        # The flags say whether a mask hides anything, and an epoch's last batch may be smaller.
        self._is_uniform = len({(each.length, each.layout) for each in signatures}) == 1
        left = (trainer.total_steps - trainer.steps_done) * trainer.accumulation
        has_read_epoch = scheduler.current.number + len(coming) + 1 == prefetcher.length
        # A later epoch is shuffled anew, which may give heavier batches unless all are alike.
        self._is_known = len(coming) >= left or (has_read_epoch and self._is_uniform)
        self._is_known &= self._is_uniform or recorder.world == 1

    def is_bounded(self, replay: Replay) -> bool:
        """Whether the rest of the run fits if the steps of this replay do."""
        if not self._is_known or replay.unbounded or self._scheduler.verifier.changes():
            return False
        # Uneven batches fragment the cache, so there must be room for their tensors twice over.
        return self._is_uniform or all(
            2 * stats.needs.allocated - stats.setup <= stats.limit for stats in replay.device_stats
        )
