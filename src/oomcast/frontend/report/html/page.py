"""Defines the parts of a page, and renders them as HTML. All of the user's data is escaped."""

from __future__ import annotations

import base64
import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib import resources
from typing import Literal, NamedTuple

import jinja2
from markupsafe import Markup, escape

from oomcast import __version__
from oomcast.common.messages.text import Text, format_size, text
from oomcast.frontend.report.html.charts import Chart, Words
from oomcast.frontend.report.terminal import clean

Tone = Literal["good", "warn", "bad"]  # the colour of a headline


class Entry(NamedTuple):
    """One entry of a list: a sentence, the points under it, and lines to copy."""

    words: Words
    details: Sequence[Words] = ()
    code: Sequence[str] = ()


class Part(NamedTuple):
    """One coloured part of a `Stack`."""

    kind: str  # its colour
    label: Words
    size: int


class Stack(NamedTuple):
    """One GPU's memory, drawn as a stacked bar."""

    label: Words
    parts: Sequence[Part]
    limit: int = 0

    @property
    def total(self) -> int:
        return sum(part.size for part in self.parts)


@dataclass
class Panel:
    """One box on a page, with a chart, bars, a list or a table. An empty one is left out."""

    name: str
    heading: Words
    caption: Words = ""
    chart: Chart | None = None
    stacks: Sequence[Stack] = ()
    entries: Sequence[Entry] = ()
    numbered: bool = False
    table: Sequence[Sequence[Words]] = ()  # the first row is its heading
    half: bool = False  # it shares a row with another

    def __bool__(self) -> bool:
        return bool(self.chart or self.stacks or self.entries or self.table)

    @property
    def scale(self) -> int:
        return max(max(stack.total, stack.limit, 1) for stack in self.stacks)


@dataclass
class Page:
    """One report: its headline, its key figures and its panels."""

    tone: Tone
    headline: Words
    lead: Sequence[Words] = ()
    command: str = ""
    figures: Sequence[tuple[Words, Words]] = ()
    panels: list[Panel] = field(default_factory=list)


def listed(name: str, heading: Words, sentences: Sequence[Words]) -> Panel:
    """Make a half-width panel that lists sentences."""
    return Panel(name, heading, entries=[Entry(words) for words in sentences], half=True)


def render(pages: Sequence[Page], language: str) -> str:
    """Render reports, one under another, as a single HTML document."""

    def say(words: Words) -> str:
        return clean(words.render(language) if isinstance(words, Text) else words)

    def prose(words: Words) -> Markup:
        """Escape a sentence, and turn its backticks into code spans."""
        return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(say(words)))))

    files = resources.files(__package__)
    style, script, template = (
        files.joinpath(f"page.{suffix}").read_text("utf-8") for suffix in ("css", "js", "jinja")
    )
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"say": say, "prose": prose, "size": format_size}
    return environment.from_string(template).render(
        pages=pages,
        language=language,
        style=Markup(style),
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        footer=text("html.footer", version=__version__),
    )
