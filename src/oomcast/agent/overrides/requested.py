"""Holds the changes that were asked for, and records which of them reached the job."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from oomcast.agent import standby
from oomcast.common.capture.advice import Applied
from oomcast.common.capture.file import Writer
from oomcast.common.catalog.settings import Changes

if TYPE_CHECKING:
    import torch


class RequestedChanges:
    """The changes to make to this job, shared by all the patches that make them."""

    def __init__(self, changes: Changes, writer: Writer) -> None:
        self._changes = changes
        # With a Trainer, its arguments are changed, and its loaders and optimizers are left alone.
        self.has_trainer = False
        # With Unsloth, its own loaders take the changes that would go to transformers' and PEFT's.
        self.has_unsloth = False
        # The first model that was loaded, for as long as LoRA may still have to be added to it.
        self.model: torch.nn.Module | None = None
        self._writer = writer
        self._applied: set[str] = set()

    @property
    def changes(self) -> Changes:
        standby.copy_now()  # What the job does from here on depends on them.
        return self._changes

    def replace(self, changes: Changes) -> None:
        self._changes = changes

    def __contains__(self, key: str) -> bool:
        return key in self.changes

    def pending(self, key: str) -> bool:
        """Say whether this change was asked for and has not been applied yet."""
        return key in self.changes and key not in self._applied

    def take(self, key: str) -> Any:
        """Return a change's value, and record it as applied. The caller must apply it."""
        if self.pending(key):
            self._applied.add(key)
            self._writer.write(Applied(key))
        return self.changes[key]
