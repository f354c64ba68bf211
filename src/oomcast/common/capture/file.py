"""The capture file: JSON Lines, appended to by several processes, readable after a kill."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeVar

from oomcast import __version__
from oomcast.common import debug
from oomcast.common.capture import advice, guard, job, memory
from oomcast.common.capture.codec import decode, dumps, stored_fields
from oomcast.common.errors import InputError
from oomcast.common.messages.text import text

FORMAT, VERSION = "oomcast-capture", 1
# The name under which each record is stored. A class may be renamed, but never its name here.
RECORDS: dict[str, type] = {
    "Started": job.Started,
    "Setup": job.Setup,
    "Note": job.Note,
    "Crash": job.Crash,
    "HostMemory": job.HostMemory,
    "Ended": job.Ended,
    "Step": memory.Step,
    "Failure": memory.Failure,
    "Usage": memory.Usage,
    "Leak": memory.Leak,
    "Timeline": memory.Timeline,
    "Coverage": memory.Coverage,
    "Asked": advice.Asked,
    "Applied": advice.Applied,
    "Fix": advice.Fix,
    "Searched": advice.Searched,
    "Most": advice.MaxFit,
    "GuardEvent": guard.GuardEvent,
    "GuardTotals": guard.GuardTotals,
    "Growth": guard.Growth,
    "DebugLine": debug.DebugLine,
}
_NAMES = {kind: name for name, kind in RECORDS.items()}
T = TypeVar("T")


class Writer:
    """Each call is one append, so that lines from several ranks never interleave."""

    def __init__(self, path: str | Path) -> None:
        self._descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o644)
        if os.fstat(self._descriptor).st_size == 0:
            self._append([{"format": FORMAT, "version": VERSION, "oomcast": __version__}])

    def write(self, *records: Any) -> None:
        self._append(
            {"record": _NAMES[type(record)], **stored_fields(record)} for record in records
        )

    def _append(self, values: Iterable[dict[str, Any]]) -> None:
        os.write(self._descriptor, "".join(dumps(value) + "\n" for value in values).encode())

    def close(self) -> None:
        os.close(self._descriptor)


class Capture:
    """The records read so far. `follow` reads those that have been appended since."""

    def __init__(self, path: str | Path | None = None, records: Iterable[Any] = ()) -> None:
        self.path = Path(path) if path else None
        self.damaged = 0  # lines that could not be read
        self._offset = 0
        self._by_kind: dict[type[Any], list[Any]] = {}
        self.add(*records)

    @classmethod
    def load(cls, path: str | Path) -> Capture:
        capture = cls(path)
        try:
            capture.follow()
        except OSError as error:
            reason = error.strerror
            raise InputError(text("capture.unreadable", path=str(path), reason=reason)) from error
        if capture._offset == 0:
            raise InputError(text("capture.foreign", path=str(path)))
        return capture

    def add(self, *records: Any) -> None:
        for record in records:
            self._by_kind.setdefault(type(record), []).append(record)

    def all(self, kind: type[T]) -> list[T]:
        return self._by_kind.get(kind, [])

    def last(self, kind: type[T]) -> T | None:
        return next(reversed(self.all(kind)), None)

    def follow(self) -> None:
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
        except (ValueError, KeyError, TypeError):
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
                self.add(decode(kind, value))
        except (ValueError, KeyError, TypeError):
            self.damaged += 1
