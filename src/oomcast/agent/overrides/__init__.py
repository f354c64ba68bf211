"""Applies `--set` and the fixes that `plan` tries inside the job, by patching its libraries.

Each patch records that its change was applied, so that `plan` can tell which ones were not.
"""

from __future__ import annotations

from oomcast.agent.overrides import (
    deepspeed,
    holders,
    lightning,
    loops,
    models,
    trainer,
    unsloth,
    vllm,
)
from oomcast.agent.overrides.requested import RequestedChanges
from oomcast.common.capture.file import Writer
from oomcast.common.catalog.settings import Changes


def install(changes: Changes, writer: Writer) -> RequestedChanges:
    """Patch the libraries that these changes need.

    Call it once torch is imported, and after the virtual GPU is installed: our patches must wrap
    its own.
    """
    requested = RequestedChanges(changes, writer)
    for library in (trainer, models, loops, deepspeed, holders, unsloth, lightning, vllm):
        library.install(requested)
    return requested


def add(requested: RequestedChanges, changes: Changes) -> None:
    """Make changes in a job that began with none, and has not yet looked for any."""
    requested.replace(changes)
    for library in (loops, holders):  # These patch only what a change needs.
        library.install(requested)
