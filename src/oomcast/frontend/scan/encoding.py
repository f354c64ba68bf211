"""Which encoding a data file has, and reading it so that bad bytes spoil one row only."""

from __future__ import annotations

import codecs
from pathlib import Path
from typing import TextIO

from oomcast.common.errors import InputError
from oomcast.common.messages.text import text

UNDECODABLE = "\udcff"
_CHUNK = 2**20
_SAMPLE = 2**16
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_ARCHIVES = (b"\x1f\x8b", b"PK\x03\x04", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"\xd0\xcf\x11\xe0")
# What Windows and Excel write in Chinese and in Western locales.
_LEGACY = ["gb18030", "big5", "cp1252"]
_WIDE = ["utf_16_le", "utf_16_be", "utf_32_le", "utf_32_be"]

codecs.register_error("oomcast", lambda error: (UNDECODABLE, getattr(error, "end", 0)))


def open_text(path: Path, encoding: str, newline: str | None = None) -> TextIO:
    name = "utf-8-sig" if encoding == "utf-8" else encoding
    return path.open(encoding=name, errors="oomcast", newline=newline)


def named(encoding: str) -> str:
    try:
        "".encode(encoding)
        return codecs.lookup(encoding).name
    except (LookupError, ValueError) as error:
        raise InputError(text("scan.no_such_encoding", encoding=encoding)) from error


def detect(path: Path) -> str:
    with path.open("rb") as file:
        chunk = file.read(_CHUNK)
        if chunk.startswith(_ARCHIVES):
            raise InputError(text("scan.binary", path=str(path)))
        for mark, encoding in _MARKS.items():
            if chunk.startswith(mark):
                return encoding
        if chunk.count(0) > 2 + len(chunk) // 100:
            return _guess(chunk[:_SAMPLE], _WIDE, path)
        while chunk and chunk.isascii():  # the first Chinese row may come late
            chunk = file.read(_CHUNK)
        lines = (chunk + file.readline(_CHUNK)).splitlines(keepends=True)
    sample = b"".join(line for line in lines if not line.isascii())
    return "utf-8" if _mostly_utf8(sample) else _guess(sample, _LEGACY, path)


def _mostly_utf8(sample: bytes) -> bool:
    """A few damaged characters are broken rows of a UTF-8 file, not another encoding."""
    decoded = sample.decode(errors="oomcast")
    damaged = decoded.count(UNDECODABLE)
    intact = len(decoded) - len(decoded.encode("ascii", "ignore")) - damaged
    return intact >= 2 * damaged


def _guess(sample: bytes, candidates: list[str], path: Path) -> str:
    from charset_normalizer import from_bytes

    best = from_bytes(sample, cp_isolation=candidates, threshold=1.0).best()
    if best is None:
        raise InputError(text("scan.unknown_encoding", path=str(path)))
    return codecs.lookup(best.encoding).name
