"""Prints to the terminal, so that no markup or escape code in the user's text is obeyed."""

from __future__ import annotations

import contextlib
import re
import sys
import unicodedata
from collections.abc import Iterator
from typing import TYPE_CHECKING

from oomcast.common.messages.text import Text

if TYPE_CHECKING:
    from rich.console import Console

ESCAPE_CODE = r"\x1b(?:\[[0-?]{0,64}[ -/]{0,4}[@-~]|\][^\x07\x1b\n]{0,512}(?:\x07|\x1b\\))"
_UNSAFE = re.compile(
    ESCAPE_CODE + r"|[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
)
_NO_BREAK_BEFORE = "，。；：、）？！"


def clean(words: str) -> str:
    """Remove what would move the cursor, set a colour or reverse the direction of the text."""
    return _UNSAFE.sub("", words)


def console(stderr: bool = False) -> Console:
    """Make a rich console that reads no markup or emoji codes.

    Style its output with `rich.text.Text` or `style=`.
    """
    from rich.console import Console  # slow to import, and a dry run's supervisor does without

    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def tell(message: Text, language: str) -> None:
    """Print one of our own remarks on standard error, marked as ours."""
    with contextlib.suppress(OSError):  # the terminal may have gone, and a job must not follow it
        print(f"oomcast: {clean(message.render(language))}", file=sys.stderr, flush=True)


def _cells(words: str) -> int:
    return sum(1 + (unicodedata.east_asian_width(character) in "WF") for character in words)


def wrap(words: str, lead: str, indent: str, width: int) -> Iterator[str]:
    """Break text into lines of `width` cells. The first starts with `lead`, the others `indent`.

    Chinese may break between any two characters, each of which is two cells wide.
    """
    line = lead
    for piece in re.findall(r" *[!-~]+(?: [KMG]iB[!-~]*)?| *.", words):
        full = _cells(line + piece) > width and piece not in _NO_BREAK_BEFORE
        if full and line not in (lead, indent):
            yield line
            line, piece = indent, piece.lstrip()
        line += piece
    yield line


def chinese_lines(words: str, width: int) -> str:
    """Wrap Chinese text, which rich cannot do: it breaks lines only at spaces."""
    width -= 2  # closing punctuation may hang past it
    return "\n".join(line for part in words.split("\n") for line in wrap(part, "", "", width))
