"""Writes and reads the capture file.

It is JSON Lines, so that several processes can append to it and it is readable after a kill.
"""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeVar

from oomcast import __version__
from oomcast.common import debug, process
from oomcast.common.capture import advice, changes, engine, guard, job, memory, timing
from oomcast.common.capture.codec import decode, dumps, stored_fields
from oomcast.common.errors import InputError
from oomcast.common.messages.text import text
from oomcast.common.terms import GuardEventKind, NoteKind

FORMAT, VERSION = "oomcast-capture", 1
# The name under which each record is stored. A class may be renamed, but never its name here.
RECORDS: dict[str, type] = {
    "Started": job.Started,
    "Process": job.Process,
    "Setup": job.Setup,
    "Work": job.Work,
    "AlikeLayers": job.AlikeLayers,
    "Note": job.Note,
    "Crash": job.Crash,
    "OldStack": job.OldStack,
    "Unsupported": job.Unsupported,
    "HostMemory": job.HostMemory,
    "Ended": job.Ended,
    "Step": memory.Step,
    "Failure": memory.Failure,
    "Usage": memory.Usage,
    "WithExpandableSegments": memory.WithExpandableSegments,
    "Leak": memory.Leak,
    "Timeline": memory.Timeline,
    "Coverage": memory.Coverage,
    "RunTime": timing.RunTime,
    "EngineBudget": engine.EngineBudget,
    "ShareRange": engine.ShareRange,
    "Change": changes.Change,
    "Recovery": changes.Recovery,
    "Revisit": changes.Revisit,
    "Asked": advice.Asked,
    "Applied": advice.Applied,
    "Trait": advice.Trait,
    "Fix": advice.Fix,
    "Searched": advice.Searched,
    "Most": advice.MaxFit,
    "Tuning": advice.Tuning,
    "GpuComparison": advice.GpuComparison,
    "GuardEvent": guard.GuardEvent,
    "GuardTotals": guard.GuardTotals,
    "Growth": guard.Growth,
    "DebugLine": debug.DebugLine,
}
_NAMES = {kind: name for name, kind in RECORDS.items()}
_UNREADABLE = (ValueError, KeyError, TypeError, OverflowError, RecursionError)
T = TypeVar("T")


class Writer:
    """Appends records to a capture file.

    Each call is a single write, so lines from several ranks never interleave. With `signed`, each
    line names the process that wrote it, which tells the jobs of one command apart.
    """

    def __init__(self, path: str | Path, signed: bool = False) -> None:
        self._signed, self._process = signed, 0
        self._descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o644)
        if os.fstat(self._descriptor).st_size == 0:
            self._append([{"format": FORMAT, "version": VERSION, "oomcast": __version__}])

    def write(self, *records: object) -> None:
        if self._signed and self._process != process.identity():
            self._process = process.identity()
            records = (job.Process(_command_line()), *records)
        signature = {"pid": self._process} if self._signed else {}
        self._append(
            {"record": _NAMES[type(record)], **stored_fields(record), **signature}
            for record in records
        )

    def _append(self, values: Iterable[dict[str, object]]) -> None:
        os.write(self._descriptor, "".join(dumps(value) + "\n" for value in values).encode())

    def close(self) -> None:
        os.close(self._descriptor)


class Capture:
    """The records of one job, and the questions that reports ask of them.

    It can be read while the job runs: `follow` adds the records that have been appended since.
    """

    def __init__(self, path: str | Path | None = None, records: Iterable[object] = ()) -> None:
        self.path = Path(path) if path else None
        self.damaged = 0  # lines that could not be read
        self.in_order: list[tuple[int, object]] = []  # each with its process, or 0 if unsigned
        self._offset = 0
        self._by_kind: dict[type, list[Any]] = {}
        self.add(*records)

    @classmethod
    def load(cls, path: str | Path) -> Capture:
        """Read a whole file. Raises `InputError` if it is unreadable or not a capture."""
        capture = cls(path)
        try:
            capture.follow()
        except OSError as error:
            reason = error.strerror
            raise InputError(text("capture.unreadable", path=str(path), reason=reason)) from error
        if capture._offset == 0:
            raise InputError(text("capture.foreign", path=str(path)))
        return capture

    def add(self, *records: object, process: int = 0) -> None:
        for record in records:
            self.in_order.append((process, record))
            self._by_kind.setdefault(type(record), []).append(record)

    def all(self, kind: type[T]) -> list[T]:
        return self._by_kind.get(kind, [])

    def last(self, kind: type[T]) -> T | None:
        return next(reversed(self.all(kind)), None)

    def failures(self) -> list[memory.Failure]:
        """The failure that counts for each GPU, earliest step first.

        A GPU has several when the command starts the job more than once, as a launcher that
        restarts it does. The last one counts: it ended the job, and it belongs to the same process
        as the last `Usage`, `Leak` and `Setup`, with which it is diagnosed.
        """
        latest = {failure.gpu: failure for failure in self.all(memory.Failure)}
        return sorted(latest.values(), key=lambda failure: (failure.steps_done, failure.gpu))

    def first_failure(self) -> memory.Failure | None:
        """The failure that every verdict, cause and report describes. None if there was none."""
        return next(iter(self.failures()), None)

    def usages(self) -> list[memory.Usage]:
        """The last `Usage` of each GPU, in the order of the GPUs."""
        latest = {usage.gpu: usage for usage in self.all(memory.Usage)}
        return [latest[gpu] for gpu in sorted(latest)]

    def usage_of(self, gpu: int) -> memory.Usage | None:
        return next((usage for usage in self.usages() if usage.gpu == gpu), None)

    def leak_of(self, gpu: int) -> memory.Leak | None:
        return next((leak for leak in reversed(self.all(memory.Leak)) if leak.gpu == gpu), None)

    def setup(self) -> job.Setup:
        """How the job really ran. All fields have their defaults if it never got that far."""
        return self.last(job.Setup) or job.Setup()

    def last_step(self) -> int:
        """The number of the last step that any GPU recorded, or 0."""
        return max((step.step for step in self.all(memory.Step)), default=0)

    def notes(self, kind: NoteKind) -> list[job.Note]:
        """The notes of one kind. Each comes once, though every rank may have written it."""
        found = (note for note in self.all(job.Note) if note.kind == kind)
        return list({(str(note.text), note.site): note for note in found}.values())

    def events(self, *kinds: GuardEventKind) -> list[guard.GuardEvent]:
        """The guard's events of these kinds, in the order in which they were written."""
        return [event for event in self.all(guard.GuardEvent) if event.kind in kinds]

    def follow(self) -> None:
        """Read the complete lines that have been appended since the last call."""
        assert self.path is not None
        with self.path.open("rb") as file:
            file.seek(self._offset)
            if self._offset == 0:
                header = file.readline(4096)
                if not header:
                    return
                self._check_header(header)
                self._offset = len(header)
            for line in file:
                if not line.endswith(b"\n"):  # still being written, or cut off
                    break
                self._offset += len(line)
                self._read(line)

    def _check_header(self, line: bytes) -> None:
        try:
            header = json.loads(line)
            version = int(header["version"]) if header["format"] == FORMAT else None
        except _UNREADABLE:
            version = None
        if version is None:
            raise InputError(text("capture.foreign", path=str(self.path)))
        if version > VERSION:
            raise InputError(
                text("capture.newer", path=str(self.path), version=version, known=VERSION)
            )

    def _read(self, line: bytes) -> None:
        try:
            value = json.loads(line)
            if kind := RECORDS.get(value["record"]):
                self.add(decode(kind, _upgraded(value)), process=int(value.get("pid", 0)))
        except _UNREADABLE:
            self.damaged += 1


def _command_line() -> list[str]:
    """Return this process's command line. One that `multiprocessing` spawned gives its parent's."""
    spawned = "--multiprocessing-fork" in sys.orig_argv
    return [sys.executable, *sys.argv] if spawned else sys.orig_argv


def _upgraded(stored: dict[str, Any]) -> dict[str, Any]:
    """Add to a stored record what an earlier release left implicit."""
    if stored["record"] == "GuardEvent":  # 0.1.0 told an OOM from other stops only by its message
        stored.setdefault("out_of_memory", stored["text"]["id"] == "guard.stopped")
    return stored
