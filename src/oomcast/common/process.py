"""Tells a job's processes apart, and ends one quickly.

A fork is a new process, unless it takes the place of its original.
"""

from __future__ import annotations

import atexit
import os
import sys
from typing import NoReturn

_replaced: dict[int, int] = {}


def identity() -> int:
    """Return the id by which the capture knows this process."""
    return _replaced.get(os.getpid(), os.getpid())


def take_place_of(original: int) -> None:
    _replaced[os.getpid()] = original


def is_the_command() -> bool:
    """Whether this is the process that was launched, and not one that it started."""
    return os.getsid(0) == os.getpid()


def exit_now() -> NoReturn:
    """Run the exit handlers and end with code 0, without unwinding or taking modules apart."""
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)
