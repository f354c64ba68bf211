"""`Text` is a message that has not been put into a language yet.

The job picks a message and writes it to the capture, and our process renders it in the reader's
language.
"""

from __future__ import annotations

import os
import string
from dataclasses import dataclass, field
from typing import Any, get_args

from oomcast.common.terms import Language

LANGUAGES: tuple[Language, ...] = get_args(Language)  # in the order of each message's pair


@dataclass
class Text:
    """A message and the values of its `{fields}`. The id is a key of `messages.MESSAGES`."""

    id: str
    values: dict[str, Any] = field(default_factory=dict)

    def render(self, language: str = "en") -> str:
        """Return the message in `language`, with its values filled in."""
        from oomcast.common.messages import MESSAGES  # most of a job's processes never need them

        if (row := MESSAGES.get(self.id)) is None:  # a capture from a later release may know more
            return " ".join([self.id, *(f"{key}={value}" for key, value in self.values.items())])
        return _Formatter(language).format(row[LANGUAGES.index(language)], **self.values)

    def __str__(self) -> str:
        return self.render()


def text(id: str, /, **values: object) -> Text:
    """Pick the message `id`, with values for its `{fields}`."""
    return Text(id, values)


class _Formatter(string.Formatter):
    """Formats like `str.format`, and also `{bytes:size}`, lists, and messages inside messages."""

    def __init__(self, language: str) -> None:
        self.language = language

    def format_field(self, value: Any, format_spec: str) -> str:
        if isinstance(value, dict) and value.keys() == {"id", "values"}:  # read back from JSON
            value = Text(**value)
        if isinstance(value, Text):
            return value.render(self.language)
        if isinstance(value, (list, tuple)):
            comma = "、" if self.language == "zh" else ", "
            return comma.join(self.format_field(item, format_spec) for item in value)
        return format_size(value) if format_spec == "size" else format(value, format_spec)


def format_size(size: float) -> str:
    """Write a number of bytes for a reader, as in "7.32 MiB" or "23.5 GiB"."""
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if abs(size) >= scale:
            value = size / scale
            return f"{value:,.{2 if abs(value) < 10 else 1 if unit == 'GiB' else 0}f} {unit}"
    return f"{size:.0f} B"


def locale_language() -> Language:
    """Return the language that OOMCAST_LANG asks for, or else the locale's."""
    for name in ("OOMCAST_LANG", "LC_ALL", "LC_MESSAGES", "LANG"):
        if value := os.environ.get(name):
            return "zh" if value.lower().startswith("zh") else "en"
    return "en"
