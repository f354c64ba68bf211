"""Launches one job, as a dry run or for real, and returns its finished capture."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
import shutil
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from oomcast.common import debug
from oomcast.common.capture.codec import dumps
from oomcast.common.capture.file import Capture, Writer
from oomcast.common.capture.job import Ended, Note, OldStack, Started
from oomcast.common.capture.request import Request
from oomcast.common.capture.standby import FOLDER as STANDBY_FOLDER
from oomcast.common.errors import InputError
from oomcast.common.messages.text import text
from oomcast.frontend.launch import dry_run, environment
from oomcast.frontend.launch.command import check_command
from oomcast.frontend.launch.real_run import real_run
from oomcast.frontend.launch.sandbox.barrier import barrier_warning
from oomcast.frontend.launch.scratch import Scratch, new_scratch
from oomcast.frontend.launch.standby import Launch, Standby
from oomcast.frontend.report.terminal import tell

# How bash and dash report a `>` that the kernel refused.
REFUSED_REDIRECTION = re.compile(
    r"(?:line \d+:|cannot create) ([^:\n]+): (?:Permission denied|Read-only file system"
    r"|Directory nonexistent|No such file or directory)"
)


def launch(
    command: list[str],
    request: Request,
    *,
    env: Mapping[str, str] | None = None,
    cwd: str | Path | None = None,
    keep: Path | None = None,
    on_progress: Callable[[Capture], None] | None = None,
    show_output: bool = False,
    scratch: Scratch | None = None,
    standby: Standby | None = None,
) -> Capture:
    """Run `command` with the agent, and return all that was recorded.

    `env` is laid over our own environment. `keep` is where the capture is saved. `show_output`
    copies a dry run's output to standard error. A job killed by a signal has a negative exit code.
    `scratch` is for a caller that has files of its own to put there. `standby`, whose scratch
    folder that must be, is given a copy of the job's process if the job leaves one.
    """
    request = dataclasses.replace(request, standby=standby is not None and sys.platform == "linux")
    given = _described(command, request, env, cwd)
    dry, began = request.mode == "plan", time.monotonic()
    check_command(given.command, dict(given.variables), given.folder, dry)
    if keep:
        _start_afresh(keep)
    with contextlib.nullcontext(scratch) if scratch else new_scratch() as scratch:
        path = keep.resolve() if keep and not dry else scratch.capture
        request = _write_request(request, path, scratch)
        variables = environment.with_agent(dict(given.variables), scratch)
        capture = Capture(path)
        follow = _Follower(capture, request, on_progress)
        with contextlib.closing(Writer(path)) as writer:
            writer.write(_started(given))
            if dry:
                supervisor = dry_run.start(
                    given._replace(variables=variables), scratch, show_output
                )
                end = dry_run.finish(supervisor, given, follow)
                if standby and supervisor.is_paused:
                    standby.hold(given, supervisor, scratch)
            else:
                lock = scratch.lock_descriptor
                end = Ended(real_run(given.command, variables, given.folder, follow, lock))
            end.seconds = time.monotonic() - began
            writer.write(*_notes(scratch, end, dry), end)
        follow()
        if keep and dry:
            keep.write_bytes(path.read_bytes())
        capture.path = keep
        return capture


def launch_from(
    standby: Standby,
    command: list[str],
    request: Request,
    *,
    env: Mapping[str, str] | None = None,
    cwd: str | Path | None = None,
    on_progress: Callable[[Capture], None] | None = None,
) -> Capture | None:
    """Do as `launch` does, from a copy of an earlier dry run. None if that cannot serve."""
    given = _described(command, dataclasses.replace(request, standby=True), env, cwd)
    if not standby.prepare(given) or (held := standby.held) is None:
        return None
    debug.log("schedule", "starting from the copy of the job's process")
    path, began = held.scratch.capture, time.monotonic()
    request = _write_request(given.request, path, held.scratch)
    os.truncate(path, 0)  # The copy has this very file open.
    capture = Capture(path)
    follow = _Follower(capture, request, on_progress)
    with contextlib.closing(Writer(path)) as writer, path.open("ab", buffering=0) as file:
        writer.write(_started(given))
        file.write(b"".join(held.records))
        held.supervisor.resume()
        end = dry_run.finish(held.supervisor, given, follow)
        end.seconds = time.monotonic() - began
        writer.write(*_notes(held.scratch, end, dry=True), end)
    follow()
    capture.path = None
    if not held.supervisor.is_paused:
        standby.close()
    return capture


def _described(
    command: list[str], request: Request, env: Mapping[str, str] | None, cwd: str | Path | None
) -> Launch:
    variables = {**os.environ, **(env or {})}
    return Launch([str(word) for word in command], request, variables, Path(cwd or ".").resolve())


def _write_request(request: Request, capture: Path, scratch: Scratch) -> Request:
    request = dataclasses.replace(request, capture=str(capture), scratch=str(scratch.root))
    scratch.request.write_text(dumps(request))
    if request.standby:
        scratch.folder(STANDBY_FOLDER)
    return request


class _Follower:
    """Reads the records that the job has appended, and passes them on, each time it is called."""

    def __init__(
        self, capture: Capture, request: Request, on_progress: Callable[[Capture], None] | None
    ) -> None:
        self._capture = capture
        self._request = request
        self._on_progress = on_progress
        self._debug_lines = 0
        self._warned = False

    def __call__(self) -> Capture:
        try:
            self._follow()
        except Exception as error:
            if self._request.mode == "plan":
                raise
            # A fault of ours must not lose a real job, nor its exit code.
            debug.caught("following the job", error)
            if not self._warned:
                self._warned = True
                reason = f"{type(error).__name__}: {error}"
                tell(text("launch.follow_failed", error=reason), self._request.language)
        return self._capture

    def _follow(self) -> None:
        with contextlib.suppress(FileNotFoundError):  # a real job may clear its own folder
            self._capture.follow()
        for line in self._capture.all(debug.DebugLine)[self._debug_lines :]:
            self._debug_lines += 1
            debug.show(line)
        if self._on_progress:
            self._on_progress(self._capture)


def _start_afresh(path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"")
    except OSError as error:
        message = text("launch.cannot_keep", path=str(path), reason=error.strerror)
        raise InputError(message) from error


def _started(launch: Launch) -> Started:
    command, request, _, folder = launch
    return Started(
        request.mode,
        command,
        str(folder),
        request.gpu_spec,
        request.gpus,
        request.memory_limit,
        request.guard,
        request.overrides,
    )


def _notes(scratch: Scratch, end: Ended, dry: bool) -> list[Note | OldStack]:
    """Note what weakens the answer: no write barrier, a refused write, or a job with no agent."""
    notes: list[Note | OldStack] = []
    if dry and (warning := barrier_warning()):
        notes.append(Note("assumption", warning))
    refused = REFUSED_REDIRECTION.search(end.output_tail)
    if refused and end.exit_code and not scratch.overlaid() and not shutil.which(refused[1]):
        notes.append(Note("guess", text("launch.redirection", path=refused[1])))
    elif scratch.bypassed.exists() or not scratch.loaded.exists():
        if scratch.too_old.exists():
            version, _, python = scratch.too_old.read_text().partition(" ")
            notes.append(Note("guess", text("launch.old", version=version)))
            notes += [OldStack(python)] if dry and version.startswith("3.") else []
        elif scratch.bypassed.exists() or end.exit_code == 0:
            notes.append(Note("guess", text("launch.no_agent")))
    return notes
