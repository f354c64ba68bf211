"""Tells a job's processes apart. A fork is a new one, unless it takes the place of its original."""

from __future__ import annotations

import os

_replaced: dict[int, int] = {}


def identity() -> int:
    """Return the id by which the capture knows this process."""
    return _replaced.get(os.getpid(), os.getpid())


def take_place_of(original: int) -> None:
    _replaced[os.getpid()] = original
