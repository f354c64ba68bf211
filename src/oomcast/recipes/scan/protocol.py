"""Defines the values that are pickled between `scan` and its child process.

`Settings` go first. Then each list of samples is answered by a `Reply`, or by a `Text` that says
why no sample can be measured.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from oomcast.common.messages.text import Text

Message = dict[str, Any]  # one turn, as the dataset has it
Tool = dict[str, object]  # the JSON schema of a function
Media = tuple[str, object]  # "image" or "video", and the file as the row gives it
# The texts or conversations (two for a preference pair), the tools, and the media.
Sample = tuple[list[Any], list[Tool] | None, list[Media]]
# The length, the part of it that is media, and the length after a cut and a round trip.
Measure = tuple[int, int, int]


@dataclass
class Settings:
    """The options of a scan that the child needs."""

    model: str
    trust_remote_code: bool = False
    cutoff: int | None = None
    media_folders: list[str] = field(default_factory=list)
    max_pixels: int | None = None
    fps: float | None = None


@dataclass
class Reply:
    """A measure, or the reason why there is none, for each sample; and all assumptions so far."""

    measures: list[Measure | Text]
    assumptions: list[Text]


class RowError(Exception):
    """An error that keeps one row from being measured. The scan goes on with the others."""

    def __init__(self, reason: Text) -> None:
        super().__init__(reason)
        self.reason = reason
