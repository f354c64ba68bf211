"""Printing in which people's own text stays text: no markup, and no escape codes."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import Console

ESCAPE_CODE = r"\x1b(?:\[[0-?]{0,64}[ -/]{0,4}[@-~]|\][^\x07\x1b\n]{0,512}(?:\x07|\x1b\\))"
_UNSAFE = re.compile(
    ESCAPE_CODE + r"|[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
)


def clean(words: str) -> str:
    """Drops what would move the cursor, set a colour or turn the text round."""
    return _UNSAFE.sub("", words)


def console(stderr: bool = False) -> Console:
    """Square brackets and colons mean nothing to it. Style with `rich.text.Text` or `style=`."""
    from rich.console import Console  # slow to import, and `explain` does without

    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)
