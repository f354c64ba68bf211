"""Keeps a copy of the job's process, from which the trials of fixes start without its imports.

The copy is made just before the job first meets something that a fix may change: an override, a
weight, a loader or the GPU's allocator. Up to there, every trial would have done the same.
`frontend/launch/standby.py` is the other half, and says which trials may start from it.
"""

from __future__ import annotations

import contextlib
import json
import os
import posix  # the same functions as in `os`, and never patched
import random
import signal
import socket
import stat
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from oomcast.agent import patching
from oomcast.common import debug, process
from oomcast.common.capture.codec import decode, dumps
from oomcast.common.capture.request import Request
from oomcast.common.capture.standby import COPY, TRIAL, WAITING, Copy, Trial, list_files

# Lightning's overrides are patches that come too late once its trainer has been made.
_TOO_EARLY = ("lightning", "pytorch_lightning")
_STREAMS = (stat.S_IFIFO, stat.S_IFSOCK)


class _Armed(NamedTuple):
    request: Request
    change_to: Callable[[Request], None]


_armed: list[_Armed] = []
gpu_was_read = False  # Something that the job did has depended on which GPU it has.


def is_allocator_variable(name: object) -> bool:
    return isinstance(name, str) and name.endswith("_ALLOC_CONF")


def _allocator_variables() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if is_allocator_variable(name)}


_first_variables = _allocator_variables()


def arm(request: Request, change_to: Callable[[Request], None]) -> None:
    """Get ready to copy this process. In a trial, `change_to` is called with its request."""
    global gpu_was_read
    import torch

    gpu_was_read = False  # Our own set-up reads only what `launch/standby.py` compares.
    if not request.standby or not process.is_the_command():
        return
    _armed.append(_Armed(request, change_to))
    loader = torch.utils.data.DataLoader

    @patching.wrap(loader, "__init__")
    def _(original: Callable[..., None], *args: object, **kwargs: object) -> None:
        # A trial may have patched it since this call began.
        (vars(loader)["__init__"] if copy_now() else original)(*args, **kwargs)

    @patching.wrap(socket, "getaddrinfo")
    def _(original: Callable[..., object], *args: object, **kwargs: object) -> object:
        copy_now()  # Two processes cannot share a connection.
        return original(*args, **kwargs)


def copy_now(before_arguments: bool = False) -> bool:
    """Copy the process, if that is still to do. It returns again in each trial, and then True.

    `before_arguments` says that the job has not yet read `sys.argv`.
    """
    if not _armed:
        return False
    armed, original = _armed.pop(), os.getpid()
    scratch, random_state = Path(armed.request.scratch), random.getstate()
    try:
        offsets = _offsets_of_open_files()
        if obstacle := _obstacle():
            raise OSError(obstacle)
        copy = Copy(
            os.path.getsize(armed.request.capture),
            list_files(str(scratch)),
            len(sys.argv) - 1 if before_arguments else None,
            _allocator_variables() != _first_variables,
            gpu_was_read,
        )
        (scratch / COPY).write_text(dumps(copy))
        if not _fork_to_wait(scratch):
            return False
    except OSError as error:
        debug.log("schedule", f"each fix will start the job afresh: {error}")
        return False
    while True:
        signal.sigwait([signal.SIGCONT])
        if not _fork_to_wait(scratch):  # Its own copy waits for the trial after this one.
            break
    process.take_place_of(original)
    random.setstate(random_state)  # Python seeds it anew in each fork.
    _become_trial(armed, offsets)
    return True


def _obstacle() -> str | None:
    """Say why a copy of this process would not go on as the process itself does."""
    others = (each for each in threading.enumerate() if each is not threading.main_thread())
    if not process.is_the_command():
        return "a fork of it got there first"
    if any(type(thread).__module__ != "tqdm._monitor" for thread in others):
        return "it has started a thread"
    if name := next(filter(sys.modules.get, _TOO_EARLY), None):
        return f"it uses {name}"
    with contextlib.suppress(ChildProcessError):
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        return "it has started a process"
    return None


def _offsets_of_open_files() -> dict[int, int]:
    """Forks share these, so each trial sets them back. A pipe or a socket cannot be set back."""
    offsets, output = {}, posix.fstat(2)
    for descriptor in map(int, posix.listdir("/proc/self/fd")):
        try:
            status = posix.fstat(descriptor)
        except OSError:  # It was the listing's own.
            continue
        if stat.S_ISREG(status.st_mode):
            offsets[descriptor] = os.lseek(descriptor, 0, os.SEEK_CUR)
        elif stat.S_IFMT(status.st_mode) in _STREAMS and not os.path.samestat(status, output):
            raise OSError("it has opened a pipe or a socket")
    return offsets


def _fork_to_wait(scratch: Path) -> bool:
    """Return True in a new process whose parent is the supervisor, and False in this one."""
    if middle := os.fork():
        with contextlib.suppress(ChildProcessError):  # The job may ignore SIGCHLD.
            os.waitpid(middle, 0)
        return False
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCONT])
        if not (waiting := os.fork()):
            return True
        (scratch / WAITING).write_text(str(waiting))
    except OSError as error:
        debug.caught("copying the job's process", error)
    posix._exit(0)


def _become_trial(armed: _Armed, offsets: dict[int, int]) -> None:
    import torch

    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCONT])
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork, and it would wait for them.
    for descriptor, offset in offsets.items():
        os.lseek(descriptor, offset, os.SEEK_SET)
    trial = decode(Trial, json.loads(Path(armed.request.scratch, TRIAL).read_bytes()))
    os.environ.update(trial.variables)
    if trial.arguments is not None:
        sys.argv[1:] = trial.arguments
    request = Request.from_environment()
    assert request is not None
    armed.change_to(request)
