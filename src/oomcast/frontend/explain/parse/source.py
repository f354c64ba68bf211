"""Reads a log of any size in bounded memory: its start, its end, and around each failure."""

from __future__ import annotations

import codecs
import json
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import IO

from oomcast.common.errors import InputError
from oomcast.common.messages.text import text

BLOCK = 2**16
HEAD_BLOCKS, TAIL_BLOCKS = 8, 4
MAX_PLACES = 12  # in between, each of which keeps three blocks

_REQUEST = b"to allocate"
_ANCHORS = (_REQUEST, b"out of memory", b"_STATUS_", b"CUDA error", b"(SIGKILL)", b"code = -9")
_NOT_TEXT = bytes({*range(1, 32)} - {*b"\a\b\t\n\f\r\x1b"})


@dataclass
class Excerpt:
    runs: list[tuple[int, str]] = field(default_factory=list)  # first line's number, and the text
    overflowed: bool = False  # there were more places with failures than are kept


def read_excerpt(file: IO[bytes], head: bytes, name: str) -> Excerpt:
    """`head` is the first block, which the caller has already read."""
    kept: dict[int, tuple[int, bytes]] = {}
    recent: deque[tuple[int, tuple[int, bytes]]] = deque(maxlen=TAIL_BLOCKS)
    seen: set[bytes] = set()
    line, places, keep_until, previous = 1, 0, HEAD_BLOCKS - 1, b""
    for index, block in enumerate(_blocks(file, head, name)):
        if places <= MAX_PLACES and _has_new_failure(previous[-64:] + block, seen):
            places += index >= HEAD_BLOCKS
            keep_until = max(keep_until, index + 1)
            kept.update(list(recent)[-1:])
        if index <= keep_until:
            kept[index] = (line, block)
        recent.append((index, (line, block)))
        line, previous = line + block.count(b"\n"), block
    kept.update(recent)
    return Excerpt(_decode(kept), places > MAX_PLACES)


def _blocks(file: IO[bytes], head: bytes, name: str) -> Iterator[bytes]:
    """In an encoding where ASCII is itself, so that anchors can be sought without decoding."""
    encoding = _wide_encoding(head)
    decoder = codecs.getincrementaldecoder(encoding)("replace")
    block = head
    while block:
        plain = block if encoding == "utf-8" else decoder.decode(block).encode(errors="replace")
        if block is head and _is_binary(plain):
            raise InputError(text("explain.binary", name=name))
        yield plain
        block = file.read(BLOCK)


def _wide_encoding(head: bytes) -> str:
    """By its byte order mark, or else by the zero that UTF-16 puts beside each ASCII character."""
    if head.startswith(
        (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
    ):
        return json.detect_encoding(head)
    even, odd = head[::2].count(0), head[1::2].count(0)
    if abs(even - odd) > len(head) / 8:
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"


def _is_binary(block: bytes) -> bool:
    """A crash can leave a run of zeros in a real log, so zeros count only when scattered."""
    odd = len(block) - len(block.translate(None, _NOT_TEXT))
    odd += block.count(b"\0") - 2 * block.count(b"\0\0")
    return odd > 4 + len(block) / 25 or not block.strip(b"\0")


def _has_new_failure(block: bytes, seen: set[bytes]) -> bool:
    known = len(seen)
    for anchor in _ANCHORS:
        for after in block.split(anchor, 64)[1:]:
            words = after[:22] if anchor is _REQUEST else after[:12].translate(None, b"0123456789")
            seen.add(anchor + words)
    return len(seen) > known


def _decode(kept: dict[int, tuple[int, bytes]]) -> list[tuple[int, str]]:
    runs: list[tuple[int, bytearray]] = []
    for index, (line, block) in sorted(kept.items()):
        if index - 1 not in kept:
            runs.append((line, bytearray()))
        runs[-1][1].extend(block)
    encoding = _encoding(b"".join(data for _, data in runs))
    return [(line, data.decode(encoding, "replace")) for line, data in runs]


def _encoding(data: bytes) -> str:
    """UTF-8, even with a few characters cut in half; else what Windows writes here or in China."""
    guess = data.decode("utf-8", "replace")
    if 2 * guess.count("\ufffd") <= len(guess) - len(guess.encode("ascii", "ignore")):
        return "utf-8"
    from charset_normalizer import from_bytes  # slow to import, and seldom needed

    best = from_bytes(data[: 4 * BLOCK], cp_isolation=["gb18030", "cp1252"]).best()
    return best.encoding if best else "gb18030"
