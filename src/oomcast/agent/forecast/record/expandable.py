"""Replays a run with expandable segments, so that this fix needs no launch of its own.

The setting changes where blocks lie, and none of the job's requests. That holds unless the job
looks at the setting, or at how much memory it has reserved.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping

from oomcast.agent import patching
from oomcast.agent.forecast.replay.rank import Replay
from oomcast.agent.standby import is_allocator_variable
from oomcast.agent.virtual_gpu.machine import machine
from oomcast.common import process
from oomcast.common.allocator import Settings


class ExpandableTrial:
    """Watches whether a replay can stand in for that launch, and prepares the replay."""

    def __init__(self) -> None:
        self._may_stand_in = False

    def install(self) -> None:
        # A shell or a launcher that started this process could have dropped the variable.
        is_set = any(map(is_allocator_variable, os.environ))
        self._may_stand_in = process.is_the_command() and not is_set

        @patching.wrap(type(os.environ), "__getitem__")
        def _(original: Callable[..., str], environ: Mapping[str, str], name: str) -> str:
            if is_allocator_variable(name):
                self._may_stand_in = False
            return original(environ, name)

    def replays(self, plain: list[Replay], new_replay: Callable[[int], Replay]) -> list[Replay]:
        """Return a fresh replay for each rank, if fragmentation may be all that troubles them."""
        stats = [each for replay in plain for each in replay.device_stats]
        tensors_fit = all(each.needs.allocated <= each.limit for each in stats)
        is_untouched = not (machine.allocator_settings or machine.reported_usage or machine.enforce)
        fails = any(replay.first_oom for replay in plain)
        if not (self._may_stand_in and is_untouched and tensors_fit and fails):
            return []
        replays = [new_replay(replay.rank) for replay in plain]
        for replay in replays:
            replay.forced_settings = Settings(expandable_segments=True)
        return replays
