"""A clue, with the line that it was read from."""

from __future__ import annotations

from typing import Any

from oomcast.common.messages.text import Text, text
from oomcast.frontend.diagnosis.causes import Clue
from oomcast.frontend.explain.parse.frames import Frame
from oomcast.frontend.explain.parse.lines import Line


def clue(cause: str, weight: int, name: str, where: Line | Frame | None, **values: Any) -> Clue:
    words: Text = text(f"clues.{name}", **values)
    if source := where and where.quote():
        words = text("causes.sourced", finding=words, source=source)
    return Clue(cause, weight, words)
