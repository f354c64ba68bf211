"""Makes a clue that quotes the line of the log from which it was read."""

from __future__ import annotations

from oomcast.common.messages.text import Text, text
from oomcast.common.terms import CauseId
from oomcast.frontend.diagnosis.causes import Clue
from oomcast.frontend.explain.parse.frames import Frame
from oomcast.frontend.explain.parse.lines import Line


def clue(
    cause: CauseId, weight: int, name: str, where: Line | Frame | None, **values: object
) -> Clue:
    """Make a clue whose sentence is the message `clues.{name}`."""
    words: Text = text(f"clues.{name}", **values)
    if source := where and where.quote():
        words = text("causes.sourced", finding=words, source=source)
    return Clue(cause, weight, words)
