"""`explain`'s answer for a terminal, or as Markdown to paste into a thread."""

from __future__ import annotations

import re
from collections.abc import Iterator

from oomcast.common.messages.text import text
from oomcast.frontend.explain.answer import Explanation
from oomcast.frontend.report.explanation import Section, headline, sections
from oomcast.frontend.report.redact import redact
from oomcast.frontend.report.terminal import clean, wrap

# Written by hand because importing rich would take a third of the time that an answer may.
_BOLD, _RED, _CYAN, _PLAIN = "\x1b[1m", "\x1b[1;31m", "\x1b[36m", "\x1b[0m"


def to_terminal(explanation: Explanation, language: str, width: int, colour: bool) -> str:
    lines: list[str] = []
    for number, failure in enumerate(explanation.failures):
        title = headline(explanation, number, language)
        lines += [_paint(line, _RED, colour) for line in wrap(title, "", "", width)]
        for section in sections(failure, language):
            lines += ["", *_terminal_section(section, width, colour)]
        lines += ["", ""]
    notes = [clean(note.render(language)) for note in explanation.notes]
    return "\n".join([*notes, *[""] * bool(notes), *lines]).rstrip() + "\n"


def _paint(words: str, code: str, colour: bool) -> str:
    return f"{code}{words}{_PLAIN}" if colour else words


def _terminal_section(section: Section, width: int, colour: bool) -> Iterator[str]:
    yield _paint(section.heading, _BOLD, colour)
    for number, item in enumerate(section.items, 1):
        listed = len(section.items) > 1 and section.name in ("notes", "futile")
        lead = f"  {number}  " if section.numbered else "  - " if listed else "  "
        indent = " " * len(lead)
        yield from wrap(item.words, lead, indent, width)
        for detail in item.details:
            yield from wrap(detail, f"{indent}- ", f"{indent}  ", width)
        for line in item.code:  # never wrapped, so that it can be copied
            yield f"{indent}  {_paint(line, _CYAN, colour)}"


def to_markdown(explanation: Explanation, language: str) -> str:
    lines: list[str] = []
    for number, failure in enumerate(explanation.failures):
        lines += [f"### {_escape(headline(explanation, number, language))}", ""]
        for section in sections(failure, language):
            lines += [f"**{section.heading}**", "", *_markdown_items(section), ""]
    lines += [_escape(note.render(language)) + "\n" for note in explanation.notes]
    return "\n".join([*lines, f"<sub>{text('explain.credit').render(language)}</sub>", ""])


def _markdown_items(section: Section) -> Iterator[str]:
    for number, item in enumerate(section.items, 1):
        lead = f"{number}. " if section.numbered else "- "
        indent = " " * len(lead)
        yield lead + _escape(item.words)
        yield from (f"{indent}- {_escape(detail)}" for detail in item.details)
        if item.code:
            code = [redact(line).replace("```", "'''") for line in item.code]
            yield from (indent + line for line in ("```", *code, "```"))


def _escape(words: str) -> str:
    """Outside code spans, nothing from a log may become a link, a tag or a mention."""
    parts = re.split(r"(`[^`]+`)", redact(clean(words)).replace("\n", " "))
    parts[::2] = [
        re.sub(r"([\\`*_\[\]<>|~#&])", r"\\\1", part).replace("@", "@\u200b") for part in parts[::2]
    ]
    return "".join(parts)
