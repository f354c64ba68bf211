"""Our side of a dry run: starts the supervisor, collects the output and decides when to stop."""

from __future__ import annotations

import contextlib
import json
import math
import os
import select
import subprocess
import sys
import time
from collections.abc import Callable
from typing import NoReturn

from oomcast.common.capture.file import Capture
from oomcast.common.capture.job import Crash, Ended, Work
from oomcast.common.capture.memory import Coverage, Failure
from oomcast.common.errors import InputError, OomcastError
from oomcast.common.messages.text import text
from oomcast.frontend.launch import environment
from oomcast.frontend.launch.real_run import handling
from oomcast.frontend.launch.sandbox import barrier
from oomcast.frontend.launch.scratch import Scratch
from oomcast.frontend.launch.standby import Launch

TAIL_BYTES = 16_384
POLL_SECONDS = 0.1
GRACE_SECONDS = 0.5  # for a job to end by itself once its forecast is complete
NEXT_JOB_SECONDS = 60.0  # for a command's next job to get going, however small the time budget
MAX_JOBS = 16  # that are forecast in one command, which may start them without end


def start(launch: Launch, scratch: Scratch, show_output: bool) -> Supervisor:
    """Start a command behind the write barrier."""
    language = launch.request.language
    env, caches = environment.for_dry_run(dict(launch.variables), scratch, launch.folder, language)
    order = {"command": launch.command, "env": env, "cwd": str(launch.folder), "caches": caches}
    return Supervisor({**order, "scratch": str(scratch.root)}, show_output)


def finish(supervisor: Supervisor, launch: Launch, follow: Callable[[], Capture]) -> Ended:
    """Wait until the forecast is complete, and end the job. Only a copy on standby is left.

    `follow` returns the capture, with the records that have been added since it was last called.
    """
    with handling(("SIGTERM", "SIGHUP"), _exit):
        try:
            _wait(supervisor, follow, patience=launch.request.time_budget)
            exit_code = supervisor.reports.get("exit")
            if launch.request.standby:
                supervisor.pause()
        finally:
            if not supervisor.is_paused:
                supervisor.stop()
    tail = supervisor.tail.decode(errors="replace")
    if "unstartable" in supervisor.reports:
        reason = supervisor.reports["unstartable"]
        raise InputError(text("launch.cannot_start", program=launch.command[0], reason=reason))
    if "stopped" not in supervisor.reports and not supervisor.is_paused:
        raise OomcastError(text("launch.warden_failed", output=tail[-1000:]))
    return Ended(int(exit_code or 0), output_tail=tail, stopped=exit_code is None)


def _exit(number: int) -> NoReturn:
    raise SystemExit(128 + number)


def _wait(supervisor: Supervisor, follow: Callable[[], Capture], patience: float) -> None:
    """Wait until the forecast is complete or the job is gone.

    The job may outlive its command, as with `python train.py &`.
    """
    state, since = None, time.monotonic()
    while supervisor.listen(POLL_SECONDS) and "idle" not in supervisor.reports:
        capture, exit_code = follow(), supervisor.reports.get("exit")
        latest = (len(capture.all(Coverage)), len(capture.all(Work)), exit_code)
        if latest != state:
            state, since = latest, time.monotonic()
        if time.monotonic() - since >= _worth_waiting(capture, exit_code, patience):
            return


def _worth_waiting(capture: Capture, exit_code: str | None, patience: float) -> float:
    """Return how many seconds to wait without progress before stopping the job.

    One finished process is not always the end: a script may prepare data with one process and train
    with the next.
    """
    coverage = capture.last(Coverage)
    if exit_code not in (None, "0") or (exit_code and capture.all(Crash)):
        return 0
    if coverage is None:
        return patience if exit_code else math.inf
    if not coverage.finished:
        return math.inf
    jobs = sum(each.finished for each in capture.all(Coverage))
    worked = coverage.steps or coverage.cut_short or capture.all(Failure)
    if jobs >= MAX_JOBS or (exit_code and worked):
        return GRACE_SECONDS
    if worked:
        return max(patience, NEXT_JOB_SECONDS)
    return patience if exit_code else math.inf


class Supervisor:
    """Starts and talks to `sandbox/supervisor.py`, whose docstring has the protocol."""

    def __init__(self, order: dict[str, object], show_output: bool) -> None:
        self.reports: dict[str, str] = {}
        self.tail = b""
        self._show_output = show_output
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(
            barrier.our_python("supervisor", "main"),
            stdin=pipe,
            stdout=pipe,
            stderr=pipe,
            start_new_session=True,
        )
        assert self._process.stdout and self._process.stderr
        self._report_pipe, self._output_pipe = (
            self._process.stdout.fileno(),
            self._process.stderr.fileno(),
        )
        self._open = [self._report_pipe, self._output_pipe]
        self._send(json.dumps(order))

    def listen(self, seconds: float) -> bool:
        """Read reports and output for `seconds`. Returns False once the supervisor has gone."""
        deadline = time.monotonic() + seconds
        while self._open and (left := deadline - time.monotonic()) > 0:
            for source in select.select(self._open, [], [], left)[0]:
                self._read(source)
        return self._report_pipe in self._open

    @property
    def is_paused(self) -> bool:
        return "paused" in self.reports

    def pause(self) -> None:
        """End the job, but not its copy on standby. If it has left none, the supervisor goes."""
        self._send("pause")
        while self.listen(0.01) and not self.is_paused:
            pass

    def resume(self) -> None:
        """Let the copy go on, as a new job."""
        self.reports, self.tail, self._show_output = {}, b"", False
        self._send("resume")

    def stop(self) -> None:
        if self._process.returncode is not None:
            return
        self._send("stop")
        while self.listen(POLL_SECONDS):
            pass
        with contextlib.suppress(BrokenPipeError), self._process:
            pass

    def _read(self, source: int) -> None:
        data = os.read(source, 65_536)
        if not data:
            self._open.remove(source)
        elif source == self._report_pipe:
            self.reports.update(line.partition(" ")[::2] for line in data.decode().splitlines())
        else:
            self.tail = (self.tail + data)[-TAIL_BYTES:]
            if self._show_output:
                sys.stderr.write(data.decode(errors="replace"))
                sys.stderr.flush()

    def _send(self, line: str) -> None:
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(line.encode() + b"\n")
            self._process.stdin.flush()
