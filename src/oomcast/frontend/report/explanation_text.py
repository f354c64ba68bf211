"""Lays out `explain`'s answer for a terminal, or as Markdown to paste into a thread."""

from __future__ import annotations

import re
from collections.abc import Iterator

from rich.text import Text as Styled

from oomcast.common.messages.text import text
from oomcast.frontend.explain.answer import Explanation
from oomcast.frontend.report.explanation import Section, headline, sections
from oomcast.frontend.report.redact import redact
from oomcast.frontend.report.terminal import clean, wrap


def to_terminal(explanation: Explanation, language: str, width: int) -> Styled:
    """Lay out the answer in lines of `width` cells. Nothing from the log is read as markup."""
    paragraphs: list[list[Styled]] = []
    if explanation.notes:
        paragraphs.append([Styled(clean(note.render(language))) for note in explanation.notes])
    for number, failure in enumerate(explanation.failures):
        title = wrap(headline(explanation, number, language), "", "", width)
        gap = [Styled()] if number else []
        paragraphs.append([*gap, *(Styled(line, "bold red") for line in title)])
        paragraphs += [list(_terminal_section(each, width)) for each in sections(failure, language)]
    return Styled("\n\n").join(Styled("\n").join(lines) for lines in paragraphs)


def _terminal_section(section: Section, width: int) -> Iterator[Styled]:
    yield Styled(section.heading, "bold")
    for number, item in enumerate(section.items, 1):
        listed = len(section.items) > 1 and section.name in ("notes", "futile")
        lead = f"  {number}  " if section.numbered else "  - " if listed else "  "
        indent = " " * len(lead)
        yield from map(Styled, wrap(item.words, lead, indent, width))
        for detail in item.details:
            yield from map(Styled, wrap(detail, f"{indent}- ", f"{indent}  ", width))
        for line in item.code:  # never wrapped, so that it can be copied
            yield Styled.assemble(f"{indent}  ", (line, "cyan"))


def to_markdown(explanation: Explanation, language: str) -> str:
    """Lay out the answer as Markdown, with home folders and secrets removed."""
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
    """Escape Markdown outside code spans, so that no log text becomes a link, tag or mention."""
    parts = re.split(r"(`[^`]+`)", redact(clean(words)).replace("\n", " "))
    parts[::2] = [
        re.sub(r"([\\`*_\[\]<>|~#&])", r"\\\1", part).replace("@", "@\u200b") for part in parts[::2]
    ]
    return "".join(parts)
