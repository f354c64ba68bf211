"""The guard's own channel to the other ranks, which is separate from the job's collectives."""

from __future__ import annotations

import atexit
import datetime
import functools
import os
import threading
import time
from collections.abc import Sequence

import torch
import torch.distributed as dist

from oomcast.agent import language
from oomcast.agent.guard import torch_private
from oomcast.common import debug
from oomcast.common.messages.text import text

_ALARM_KEY = "oomcast/stop"
_POLL_SECONDS = 1.0
_GRACE_SECONDS = 10.0  # for a rank to end by itself after the alarm
_VOTE_TIMEOUT = datetime.timedelta(hours=2)  # The job's own collectives time out long before.


class PeerChannel:
    """Lets the ranks vote, and lets any rank end them all.

    Votes go through a gloo group, which needs no GPU memory. The alarm is a counter in the job's
    store, which a thread on each rank polls.
    """

    def __init__(self) -> None:
        self.group = dist.new_group(backend="gloo", timeout=_VOTE_TIMEOUT)
        self._store = torch_private.shared_store()
        self._key = f"{_ALARM_KEY}/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
        self._leaving = threading.Event()
        self._alarmed = False
        self._thread = threading.Thread(target=self._listen, name="oomcast-alarm", daemon=True)
        self._thread.start()
        atexit.register(self._leave)

    def maximum(self, values: Sequence[int]) -> list[int]:
        """The maximum of each value over all ranks. Every rank must call this."""
        tensor = torch.tensor([int(value) for value in values], device="cpu")
        dist.all_reduce(tensor, dist.ReduceOp.MAX, self.group)
        return list(tensor.tolist())

    def sound_alarm(self) -> None:
        """Make every rank end within the grace period, even one that is stuck in a collective."""
        if self._alarmed:
            return
        self._alarmed = True
        try:
            self._store.add(self._key, 1)
        except RuntimeError as error:  # The rank that held the store has ended already.
            debug.caught("telling the other ranks to stop", error)
        time.sleep(2 * _POLL_SECONDS)  # The store may live in this process, so let them read it.

    def _listen(self) -> None:
        try:
            while not self._alarmed and not self._leaving.wait(_POLL_SECONDS):
                self._alarmed |= self._store.add(self._key, 0) > 0
        except RuntimeError as error:  # The store goes when the rank that holds it ends.
            debug.caught("listening for another rank's alarm", error)
        # The main thread may be waiting in a collective, where no exception can reach it.
        if self._alarmed and not threading.Event().wait(_GRACE_SECONDS):
            language.say(text("guard.ended_elsewhere"))
            os._exit(1)

    def _leave(self) -> None:
        self._leaving.set()
        if not self._alarmed:
            self._thread.join(_POLL_SECONDS)


@functools.cache
def peers() -> PeerChannel:
    """This process's one channel. The first call is a collective."""
    return PeerChannel()


def stop_all() -> None:
    """End every rank, if the guard has opened a channel between them."""
    if peers.cache_info().currsize:
        peers().sound_alarm()
