"""The changes that were asked for, and a record of those that reached the job."""

from __future__ import annotations

from typing import Any

from oomcast.common.capture.advice import Applied
from oomcast.common.capture.file import Writer


class RequestedChanges:
    def __init__(self, changes: dict[str, Any], writer: Writer) -> None:
        self.changes = changes
        self.has_trainer = False  # then its arguments rule, and loaders and optimizers are its own
        self.model: Any = None  # the first that was loaded, while LoRA may have to be added to it
        self._writer = writer
        self._applied: set[str] = set()

    def __contains__(self, key: str) -> bool:
        return key in self.changes

    def pending(self, key: str) -> bool:
        return key in self.changes and key not in self._applied

    def take(self, key: str) -> Any:
        """The value, for a caller that is about to apply it."""
        if self.pending(key):
            self._applied.add(key)
            self._writer.write(Applied(key))
        return self.changes[key]
