"""Replays a run again under worse conditions, to find out how much its figures could move."""

from __future__ import annotations

from collections.abc import Callable

from oomcast.agent.forecast.replay.rank import NO_LIMIT, MemoryLimits, Replay
from oomcast.common.capture.memory import Usage

RESERVED_ERROR = 0.11  # the most by which peak reserved was seen too low; see docs/accuracy.md
NewReplay = Callable[[MemoryLimits], Replay]


def add_stream_range(new_replay: NewReplay, usages: list[Usage]) -> None:
    """Set each usage's `reserved_range`, for a job that uses several CUDA streams.

    One end is for streams that keep up with the host. The other is for streams that lag.
    """
    lagging = new_replay(MemoryLimits(NO_LIMIT, NO_LIMIT))
    lagging.streams_keep_up = False
    lagging.advance(0)
    for usage, stats in zip(usages, lagging.device_stats, strict=False):
        usage.reserved_range = sorted([usage.peak_reserved, stats.needs[1]])


def try_with_less_room(
    replay: Replay, new_replay: NewReplay, usages: list[Usage], hurry_at: float
) -> None:
    """Set `fails_with_less` if a run that fits has less room than fragmentation may yet take.

    Fragmentation depends on the exact order of allocations, which is not known for every kernel.
    It wastes no more than the run allocates, and little with expandable segments. If the tensors
    leave twice that room, the run fails with less only through waste that is already forecast, and
    that another order would as likely remove as add to.
    """
    stats = max(replay.device_stats, key=lambda each: each.peaks.reserved / each.limit)
    doubt = min(int(RESERVED_ERROR * stats.limit), stats.needs.allocated - stats.setup)
    if replay.first_oom or replay.expands_segments or stats.peaks.reserved + doubt <= stats.limit:
        return
    if stats.needs.allocated + 2 * doubt <= stats.limit:
        return
    trial = new_replay(replay.limits._replace(less=doubt))
    trial.advance(hurry_at)
    if trial.first_oom:
        usages[trial.first_oom.gpu].fails_with_less = doubt
