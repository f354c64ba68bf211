"""The debug log that `OOMCAST_DEBUG` switches on, for finding out what oomcast did to a job.

`OOMCAST_DEBUG=1` shows every topic, and a list such as `OOMCAST_DEBUG=patch,schedule` shows some.
"""

from __future__ import annotations

import contextlib
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal, get_args

Topic = Literal[
    "patch",  # each patch that was applied to a library, or whose target was missing
    "error",  # each exception that oomcast caught and went on from
    "schedule",  # what a forecast executed, and why it executed a micro-batch
    "fixes",  # each fix that was tried, and how its forecast ended
    "frames",  # oomcast's own frames stay in the traceback of a job that crashes
]


@dataclass
class DebugLine:
    """One line of the debug log. A job writes it to the capture, and our process prints it."""

    topic: str
    message: str
    process: int = 0


def show(line: DebugLine) -> None:
    print(f"oomcast[{line.process}] {line.topic}: {line.message}", file=sys.stderr, flush=True)


_destination: Callable[[DebugLine], None] = show


def send_to(destination: Callable[[DebugLine], None]) -> None:
    """Send this process's lines elsewhere. A dry run's own standard error is not shown."""
    global _destination
    _destination = destination


def enabled(topic: Topic) -> bool:
    words = {word.strip() for word in os.environ.get("OOMCAST_DEBUG", "").split(",")} - {"", "0"}
    return topic in words or (bool(words) and words.isdisjoint(get_args(Topic)))


def log(topic: Topic, message: str) -> None:
    if enabled(topic):
        with contextlib.suppress(OSError):  # A full disk must not stop the job.
            _destination(DebugLine(topic, message, os.getpid()))


def caught(doing: str, error: BaseException) -> None:
    """Note an exception that is not raised again. `doing` completes "while ..."."""
    if enabled("error"):
        log("error", f"while {doing}:\n{''.join(traceback.format_exception(error)).rstrip()}")


@contextlib.contextmanager
def catching(doing: str) -> Iterator[None]:
    """Go on after any exception, and note it. If the user loses anything by it, tell them too."""
    try:
        yield
    except Exception as error:
        caught(doing, error)
