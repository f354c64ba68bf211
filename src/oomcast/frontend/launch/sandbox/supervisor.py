"""The parent of a dry run. It outlives our process, and sees that nothing is left behind.

Standard input brings the order, as a line of JSON, and later `stop`. If it ends without that, our
process has died, and the supervisor removes the scratch folder too. Standard output reports
`unstartable REASON`, `exit CODE` and `stopped`. Standard error is the job's output.
"""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import select
import signal
import sys
import time
from pathlib import Path

from oomcast.frontend.launch.sandbox import barrier
from oomcast.frontend.launch.scratch import Scratch

PR_SET_CHILD_SUBREAPER = 36
INSPECT_SECONDS = 2.0


def main() -> None:
    with open(0, "rb", buffering=0) as orders:
        order = json.loads(orders.readline())
        scratch, leader = Scratch(Path(order.pop("scratch"))), None
        if sys.platform == "linux":  # orphans, daemons among them, become our children
            ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
            signal.signal(number, lambda *_: sys.exit(1))
        try:
            job = barrier.start_behind(scratch=scratch, **order)
            leader = job.pid
            _watch(leader, scratch)
        except OSError as error:
            _report(f"unstartable {error.strerror}")
        finally:
            _kill_everything(leader)
            _report("stopped")
            os.close(1)
            if orders.readline() != b"stop\n":
                scratch.remove()


def _report(line: str) -> None:
    with contextlib.suppress(BrokenPipeError):
        os.write(1, line.encode() + b"\n")


def _watch(leader: int, scratch: Scratch) -> None:
    """Report the command's exit, and return when told to stop or when no process is left."""
    inspected, inspector = time.monotonic(), Inspector(scratch)
    while not select.select([0], [], [], 0.02)[0]:
        try:
            pid, status = os.waitpid(-1, os.WNOHANG)
        except ChildProcessError:
            return
        if pid == leader:
            _report(f"exit {os.waitstatus_to_exitcode(status)}")
        if time.monotonic() - inspected > INSPECT_SECONDS:
            inspected = time.monotonic()
            if inspector.finds_bypass():
                scratch.bypassed.touch()
                return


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


def _kill_everything(leader: int | None) -> None:
    if leader and sys.platform != "linux":
        with contextlib.suppress(OSError):
            os.killpg(leader, signal.SIGKILL)
    while True:
        for pid in _descendants():
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        try:
            os.wait()
        except ChildProcessError:
            return
