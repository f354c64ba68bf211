"""What every reader of a data file gives."""

from __future__ import annotations

import codecs
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TextIO

from oomcast.common.messages.text import Text, text

# About a million tokens. A tokenizer needs a few hundred bytes of RAM for each character.
ROW_LIMIT = 4_000_000
TOO_LARGE = text("scan.too_large", limit=ROW_LIMIT)
UNDECODABLE = "\udcff"  # stands for bytes that are not in the file's encoding

codecs.register_error("oomcast", lambda error: (UNDECODABLE, getattr(error, "end", 0)))


class Record(NamedTuple):
    line: int | None  # where the row starts; Parquet has no lines
    value: Any  # as parsed, or a Text that says why it could not be
    raw: str = ""  # as written
    size: int = 0  # roughly, where there is no text to measure


class Reader(Protocol):
    format: str

    def records(self) -> Iterator[Record]: ...

    def copy(self, keep: Iterable[bool], target: Path) -> None:
        """Writes the records for which `keep` is true, in the same format."""


def bounded_lines(file: TextIO) -> Iterator[str | Text]:
    """Never holds more than the limit, however long a line is."""
    while line := file.readline(ROW_LIMIT + 1):
        if len(line) <= ROW_LIMIT or line.endswith("\n"):
            yield line
            continue
        yield TOO_LARGE
        while line and not line.endswith("\n"):
            line = file.readline(ROW_LIMIT)


def kept_text(reader: Reader, keep: Iterable[bool]) -> Iterator[str]:
    return (record.raw for record, kept in zip(reader.records(), keep, strict=True) if kept)


def open_text(path: Path, encoding: str, newline: str | None = None) -> TextIO:
    """Open a data file so that bad bytes become `UNDECODABLE`, and spoil one row only."""
    name = "utf-8-sig" if encoding == "utf-8" else encoding  # drops a byte-order mark
    return path.open(encoding=name, errors="oomcast", newline=newline)


def create_text(target: Path) -> TextIO:
    return target.open("w", encoding="utf-8", newline="")
