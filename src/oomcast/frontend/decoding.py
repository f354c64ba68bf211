"""Finds the encoding of a log or a data file, with one call to charset-normalizer."""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterable

import charset_normalizer

BLOCK = 2**16  # bytes read at a time
# Bytes that may be part of a longer character, in UTF-8 and in the East Asian encodings.
_CHARACTER_PARTS = bytes(range(0x30, 0x100))
# The library takes a terminal's bell, backspace and escape for signs of a wrong encoding.
_TERMINAL_CODES = bytes.maketrans(b"\a\b\x1b", b"   ")
# A long stretch of ASCII, with its two ends. What lies between them is a multiple of four bytes.
_LONG_ASCII = re.compile(rb"([\t-~]{64})(?:[\t-~]{4})+([\t-~]{64})")


def encoding_of(blocks: Iterable[bytes], *, tolerant: bool = False) -> str | None:
    """Name the codec that reads a file, given as blocks of `BLOCK` bytes. None if none does.

    `tolerant` accepts the best reading however garbled it is. That suits a log, whose figures are
    ASCII, and not a dataset, where each character counts.
    """
    match = charset_normalizer.from_bytes(
        _sample(blocks),
        threshold=10.0 if tolerant else 0.2,
        cp_exclusion=["shift_jis_2004", "shift_jisx0213"],  # they read JSON's backslash as a yen
        preemptive_behaviour=False,  # an `encoding="gbk"` in the text is not about this file
    ).best()
    if match is None:
        return None
    # A sample of plain ASCII is UTF-8 too, and the rest of the file may need that.
    return "utf-8" if match.encoding == "ascii" else codecs.lookup(match.encoding).name


def _sample(blocks: Iterable[bytes]) -> bytes:
    """Choose the bytes that stand for the file, since the library holds all that it is given.

    They come from two blocks. ASCII is the same in most encodings, and would crowd out a few
    Chinese rows that come late, so most of it is left out.
    """
    remaining = iter(blocks)
    sample = next(remaining, b"")
    if sample.isascii():
        sample = next((block for block in remaining if not block.isascii()), sample)
    sample += next(remaining, b"")
    if len(sample) == 2 * BLOCK:  # it may end inside a character
        sample = sample.rstrip(_CHARACTER_PARTS).ljust(len(sample))
    sample = sample.translate(_TERMINAL_CODES)
    return _LONG_ASCII.sub(rb"\1\2", sample)
