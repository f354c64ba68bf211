"""What happens when a part of oomcast itself fails inside a real job.

The job may well finish without that part, so it goes on, and the user is told once. On the virtual
GPU the opposite holds: a forecast with a part missing would be wrong, so the error is raised.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

from oomcast.common import debug
from oomcast.common.capture.guard import GuardEvent
from oomcast.common.messages.text import Text, text

_write: Callable[[GuardEvent], None] | None = None
_reported: set[str] = set()


def report_to(write: Callable[[GuardEvent], None]) -> None:
    """From now on, make `tolerated` record a failure with `write`, instead of raising it."""
    global _write
    _write = write


@contextlib.contextmanager
def tolerated(describe: Callable[[str], Text]) -> Iterator[None]:
    """Run a part that a real job can do without. `describe` turns the error into a message."""
    try:
        yield
    except Exception as error:
        if _write is None:
            raise
        message = describe(f"{type(error).__name__}: {error}")
        debug.caught(f"running a part that the job can do without ({message.id})", error)
        if str(message) not in _reported:
            _reported.add(str(message))
            with contextlib.suppress(OSError):  # A full disk must not stop the job.
                _write(GuardEvent("fault", message))


def no_guard(error: str) -> Text:
    return text("guard.aside", why=text("guard.aside_fault", error=error))


def no_monitor(error: str) -> Text:
    return text("guard.watch_fault", error=error)


def no_setup(error: str) -> Text:
    return text("guard.setup_fault", error=error)


def no_patch(library: str, error: str) -> Text:
    return text("guard.patch_fault", library=library, error=error)


def no_expandable_segments(error: str) -> Text:
    return text("guard.allocator_fault", error=error)
