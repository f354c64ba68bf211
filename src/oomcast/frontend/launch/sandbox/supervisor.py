"""The parent of a dry run. It outlives our process, and sees that nothing is left behind.

Standard input brings the order, as a line of JSON, and later `stop`. If it ends without that, our
process has died, and the supervisor removes the scratch folder too. Standard output reports
`unstartable REASON`, `exit CODE` and `stopped`. Standard error is the job's output.

A job may leave a copy of itself on standby. `idle` reports that only the copy is left. The order
`pause` ends all but the copy, and is answered with `paused`. `resume` lets the copy go on.
"""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import json
import os
import select
import signal
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

from oomcast.common.capture.standby import WAITING
from oomcast.frontend.launch.sandbox import barrier
from oomcast.frontend.launch.scratch import Scratch

PR_SET_CHILD_SUBREAPER = 36
INSPECT_SECONDS = 2.0


def main() -> None:
    with open(0, "rb", buffering=0) as orders:
        order = json.loads(orders.readline())
        scratch, leader, last_order = Scratch(Path(order.pop("scratch"))), None, b""
        if sys.platform == "linux":  # orphans, daemons among them, become our children
            ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
            signal.signal(number, lambda *_: sys.exit(1))
        try:
            job = barrier.start_behind(scratch=scratch, **order)
            leader = job.pid
            last_order = _supervise(leader, orders, scratch)
        except OSError as error:
            _report(f"unstartable {error.strerror}")
        finally:
            _kill_everything(leader)
            _report("stopped")
            os.close(1)
            if b"stop\n" not in itertools.chain([last_order], orders):
                scratch.remove()


def _supervise(leader: int, orders: BinaryIO, scratch: Scratch) -> bytes:
    """Watch the job, and each trial that starts from its copy. Returns the last order, if any."""
    while _watch(leader, scratch):
        order, waiting = orders.readline(), _waiting(scratch)
        if order != b"pause\n" or waiting is None:
            return order
        while others := set(_descendants()) - {waiting}:
            _kill(others)
            os.wait()
        _report("paused")
        if (order := orders.readline()) != b"resume\n":
            return order
        (scratch.root / WAITING).unlink()
        os.kill(leader := waiting, signal.SIGCONT)
    return b""


def _waiting(scratch: Scratch) -> int | None:
    """Return the id of the process that is on standby, if one is."""
    with contextlib.suppress(OSError, ValueError):
        if (pid := int((scratch.root / WAITING).read_text())) in _descendants():
            return pid
    return None


def _report(line: str) -> None:
    with contextlib.suppress(BrokenPipeError):
        os.write(1, line.encode() + b"\n")


def _watch(leader: int, scratch: Scratch) -> bool:
    """Report the command's exit. Returns True at an order, and False if the job is over."""
    inspected, inspector = time.monotonic(), Inspector(scratch)
    while not select.select([0], [], [], 0.02)[0]:
        try:
            pid, status = os.waitpid(-1, os.WNOHANG)
        except ChildProcessError:
            return False
        if pid == leader:
            _report(f"exit {os.waitstatus_to_exitcode(status)}")
        if pid and _descendants() == [_waiting(scratch)]:
            _report("idle")
        if time.monotonic() - inspected > INSPECT_SECONDS:
            inspected = time.monotonic()
            if inspector.finds_bypass():
                scratch.bypassed.touch()
                return False
    return True


class Inspector:
    """Looks among the job's processes for one that trains without the agent."""

    def __init__(self, scratch: Scratch) -> None:
        self._scratch = scratch
        self._suspects: set[int] = set()

    def finds_bypass(self) -> bool:
        """Whether one process has looked so twice in a row.

        Once is no proof: if a worker exits while its memory map is read, the map is cut short.
        """
        earlier = self._suspects
        self._suspects = {
            pid for pid in _descendants() if _trains_without_agent(pid, self._scratch)
        }
        return bool(earlier & self._suspects)


def _trains_without_agent(pid: int, scratch: Scratch) -> bool:
    """Whether a process has imported torch without loading the agent.

    It would load real weights, and train on the CPU for days.
    """
    try:
        maps = Path(f"/proc/{pid}/maps").read_bytes()
    except OSError:
        return False
    return b"libtorch_python" in maps and f"{scratch.root.name}/loaded".encode() not in maps


def _descendants() -> list[int]:
    children: dict[int, list[int]] = {}
    for pid in os.listdir("/proc") if sys.platform == "linux" else ():
        if pid.isdigit():
            with contextlib.suppress(OSError, IndexError):
                fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
                children.setdefault(int(fields[1]), []).append(int(pid))
    found = [os.getpid()]
    for parent in found:
        found.extend(children.get(parent, ()))
    return found[1:]


def _kill(processes: Iterable[int]) -> None:
    for pid in processes:
        with contextlib.suppress(OSError):
            os.kill(pid, signal.SIGKILL)


def _kill_everything(leader: int | None) -> None:
    if leader and sys.platform != "linux":
        with contextlib.suppress(OSError):
            os.killpg(leader, signal.SIGKILL)
    while True:
        _kill(_descendants())
        try:
            os.wait()
        except ChildProcessError:
            return
