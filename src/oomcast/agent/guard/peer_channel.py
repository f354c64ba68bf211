"""The guard's own line to the other ranks, apart from the job's collectives."""

from __future__ import annotations

import atexit
import contextlib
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
from oomcast.common.messages.text import text

_ALARM = "oomcast/stop"
_POLL_SECONDS, _GRACE_SECONDS = 1.0, 10.0
_VOTE_TIMEOUT = datetime.timedelta(hours=2)  # the job's own collectives time out long before


class PeerChannel:
    """A group on the host for votes, and a thread that ends this rank when another has to stop."""

    def __init__(self) -> None:
        self.group = dist.new_group(backend="gloo", timeout=_VOTE_TIMEOUT)
        self._store = torch_private.shared_store()
        self._key = f"{_ALARM}/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
        self._leaving, self._alarmed = threading.Event(), False
        self._thread = threading.Thread(target=self._listen, name="oomcast-alarm", daemon=True)
        self._thread.start()
        atexit.register(self._leave)

    def maximum(self, values: Sequence[int]) -> list[int]:
        tensor = torch.tensor([int(value) for value in values], device="cpu")
        dist.all_reduce(tensor, dist.ReduceOp.MAX, self.group)
        return list(tensor.tolist())

    def sound_alarm(self) -> None:
        if self._alarmed:
            return
        self._alarmed = True
        with contextlib.suppress(RuntimeError):
            self._store.add(self._key, 1)
        time.sleep(2 * _POLL_SECONDS)  # the store may live in this process

    def _listen(self) -> None:
        with contextlib.suppress(RuntimeError):  # the store goes when its rank does
            while not self._alarmed and not self._leaving.wait(_POLL_SECONDS):
                self._alarmed |= self._store.add(self._key, 0) > 0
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
    return PeerChannel()


def stop_all() -> None:
    """Ends every rank, if the guard has joined them."""
    if peers.cache_info().currsize:
        peers().sound_alarm()
