"""Changes a job's settings from outside."""

from __future__ import annotations

from typing import Any

from oomcast.agent.overrides import deepspeed, holders, loops, models, trainer
from oomcast.agent.overrides.requested import RequestedChanges
from oomcast.common.capture.file import Writer


def install(changes: dict[str, Any], writer: Writer) -> None:
    """Call once torch is imported, and after the virtual GPU, whose patches ours must wrap."""
    requested = RequestedChanges(changes, writer)
    for library in (trainer, models, loops, deepspeed, holders):
        library.install(requested)
