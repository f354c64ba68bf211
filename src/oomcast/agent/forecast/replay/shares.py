"""Finds the shares of a GPU with which a job and its rollout engine both fit, by replaying it."""

from __future__ import annotations

import bisect

from oomcast.agent.forecast.replay.margins import NewReplay
from oomcast.agent.forecast.replay.rank import Replay
from oomcast.common.capture.engine import CACHE, FREE_CHECK, STEPS, EngineBudget, ShareRange
from oomcast.common.capture.memory import Failure, Moment, TensorInfo
from oomcast.common.terms import TIGHT


def refusal(engine: EngineBudget, replayed: list[Failure]) -> Failure | None:
    """Return the engine's refusal to start with too small a cache, unless a failure came first."""
    in_setup = (failure.moment for failure in replayed if failure.moment.phase == "setup")
    if engine.missing <= 0 or any(not moment.breakdown.get("engine") for moment in in_setup):
        return None
    cache = TensorInfo(engine.least_kv_cache, "engine", module=CACHE)
    return Failure(0, 0, cache.size, Moment(0, "setup", 0, 0), cache)


def share_range(
    engine: EngineBudget, replay: Replay, new_replay: NewReplay, hurry_at: float
) -> ShareRange:
    """Return the range. Its highest share still leaves the margin below which a job is tight."""
    room = min(stats.limit for stats in replay.device_stats)
    limits = replay.limits._replace(less=round((1 - TIGHT) * room), overdraw=False)

    def fails(step: int, hurry_at: float = 0) -> bool:
        share, trial = step / STEPS, new_replay(limits)
        requested = round(share * engine.bytes_per_share)
        trial.resized = {CACHE: engine.cache_at(share), FREE_CHECK: requested}
        trial.advance(hurry_at, until_failure=True)
        return trial.first_oom is not None

    lowest = engine.share_for(engine.least_kv_cache)
    steps = range(round(lowest * STEPS), STEPS)
    # The heaviest steps alone narrow it down. Fragmentation over all of them may lower it further.
    passed = steps[: bisect.bisect_left(steps, True, key=fails)]
    highest = next((step for step in reversed(passed) if not fails(step, hurry_at)), None)
    return ShareRange(lowest, highest and highest / STEPS)
