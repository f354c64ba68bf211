"""Makes a real job finish with the same training."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

from oomcast.agent import patching
from oomcast.agent.guard import allocator, session, trainer
from oomcast.agent.monitor.watch import Monitor
from oomcast.common.capture.file import Writer
from oomcast.common.capture.guard import GuardEvent
from oomcast.common.capture.request import Request
from oomcast.common.messages.text import text


def install(request: Request, writer: Writer) -> None:
    """Watches the job, and guards its Trainer unless only watching was asked for."""
    found = session.GuardSession.of(request)
    found.write = writer.write
    session.installed = found
    _safely(writer, Monitor(request, found).install)
    _safely(writer, allocator.install, request, found)
    if not found.watch_only:
        patch = functools.partial(_safely, writer, trainer.patch)
        patching.when_imported("transformers.trainer")(patch)


def _safely(writer: Writer, action: Any, *args: Any) -> None:
    try:
        action(*args)
    except Exception as error:  # the job may well finish without that part of us
        why = text("guard.aside_fault", error=f"{type(error).__name__}: {error}")
        with contextlib.suppress(OSError):
            writer.write(GuardEvent("fault", text("guard.aside", why=why)))
