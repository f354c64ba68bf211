"""Runs the real job, which shares our terminal and files and receives our signals."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from oomcast.common.errors import InputError
from oomcast.common.messages.text import text

FORWARDED = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
POLL_SECONDS = 0.2


def real_run(
    command: list[str],
    env: dict[str, str],
    cwd: Path,
    follow: Callable[[], object],
    lock: int | None,
) -> int:
    """Run the command to its end, calling `follow` as it goes. Returns its exit code.

    The job inherits `lock`, so that its scratch folder stays even if we are killed before it ends.
    """
    if lock is not None:
        os.set_inheritable(lock, True)
    received: list[int] = []
    with handling(FORWARDED, received.append), contextlib.closing(_SignalSentinel()) as sentinel:
        try:
            job = subprocess.Popen(command, env=env, cwd=cwd, close_fds=False)
        except OSError as error:
            message = text("launch.cannot_start", program=command[0], reason=error.strerror)
            raise InputError(message) from error
        while True:
            with contextlib.suppress(subprocess.TimeoutExpired):
                return job.wait(POLL_SECONDS)
            while received:
                number = received.pop(0)
                if not sentinel.saw(number):
                    job.send_signal(number)
            follow()


@contextlib.contextmanager
def handling(names: Iterable[str], handler: Callable[[int], object]) -> Iterator[None]:
    """Handle the named signals for the length of the block.

    A signal that is ignored, as under nohup, stays ignored, so that the job inherits that.
    """
    previous = {}
    if threading.current_thread() is threading.main_thread():
        for number in (getattr(signal, name) for name in names):
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                previous[number] = signal.signal(number, lambda number, _: handler(number))
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier)


class _SignalSentinel:
    """An idle process beside the job, which dies of any signal sent to the whole group.

    Ctrl-C and schedulers reach the job by themselves, and a second copy from us would interrupt
    its clean-up. `kill PID` reaches only us.
    """

    def __init__(self) -> None:
        self._process = self._start()

    @staticmethod
    def _start() -> subprocess.Popen[bytes]:
        return subprocess.Popen(["/bin/sh", "-c", "ulimit -c 0; read _"], stdin=subprocess.PIPE)

    def saw(self, number: int) -> bool:
        """Whether this signal went to the whole group, so that the job has it already."""
        try:
            code = self._process.wait(0.1)
        except subprocess.TimeoutExpired:
            return False
        self.close()
        self._process = self._start()
        return code == -number

    def close(self) -> None:
        self._process.communicate()
