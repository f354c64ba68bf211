"""Reads and writes sizes of memory as people type them on the command line."""

from __future__ import annotations

import re
from collections.abc import Sequence

from oomcast.common.errors import InputError
from oomcast.common.messages.text import text

_SIZE = re.compile(r"(\d{1,20}(?:\.\d+)?|\.\d+)\s*(?:([kmgt])(?:i?b)?|b|bytes)?", re.IGNORECASE)
MIN_SIZE = 2**20


def parse_size(size: str | int) -> int:
    """Read `24GiB`, `24G` or a number of bytes. GB means 2**30, as it does on a GPU's box."""
    match = _SIZE.fullmatch(str(size).strip())
    if match is None:
        raise InputError(text("cli.size", value=str(size)))
    power = "kmgt".index(match[2].lower()) + 1 if match[2] else 0
    value = int(float(match[1]) * 1024**power)
    if value < MIN_SIZE:  # a bare `24` is a forgotten unit
        raise InputError(text("cli.size_tiny", value=str(size)))
    return value


def exact_size(size: int, units: Sequence[str] = ("GiB",)) -> str:
    """Write a size in the first of `units` that holds it exactly, or else in bytes."""
    for unit in units:
        scale = parse_size(f"1{unit}")
        if size % scale == 0:
            return f"{size // scale}{unit}"
    return str(size)
