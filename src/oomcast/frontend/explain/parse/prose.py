"""Reads what the user says in their own words, in English or Chinese. It counts as hearsay."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Literal

from oomcast.frontend.explain.parse.lines import Line

Occasion = Literal["evaluation", "checkpoint"]

FIRST_LINES = 2000  # people write at the top
_FAILS = re.compile(r"\boom\b|out of memory|this error|crash|overflow|fails|爆显存|显存|报错")
_WORKS = re.compile(r"\bbefore\b|\bnot (?:in|during|when)|之前|不是|\?|traceback|warning|info\b")
_WHEN = r"(?:during|while|when|in|at|on|after|for) (?:the |my )?(?:[a-z-]+ )?"
_OCCASIONS: dict[Occasion, re.Pattern[str]] = {
    "evaluation": re.compile(
        rf"{_WHEN}(?:eval|validat|predict)|(?:评估|验证|eval)(?:时|的时|阶段|过程)"
    ),
    "checkpoint": re.compile(rf"{_WHEN}(?:sav(?:e|ing)|resum(?:e|ing))\b|保存.{{0,10}}时|续训"),
}
_GROWS = re.compile(
    r"keeps? (?:on )?(?:grow|increas|ris|climb)|gradually|creep|memory leak"
    r"|不断[增上]|持续[增上]|一直[增上]|逐[渐步][增上]|越来越|涨|泄[露漏]"
)


def own_lines(lines: Sequence[Line], speaker: str) -> Iterator[Line]:
    """Yield the lines near the top that `speaker` wrote."""
    return (line for line in lines[:FIRST_LINES] if line.speaker == speaker)


def occasion(lines: Sequence[Line], speaker: str) -> tuple[Occasion, Line] | None:
    """Find a sentence that says that the job fails during "evaluation" or at a "checkpoint"."""
    for line in own_lines(lines, speaker):
        for sentence in re.split(r"[.!] |[。;]", line.text[:1000].lower()):
            if _FAILS.search(sentence) and not _WORKS.search(sentence):
                for name, pattern in _OCCASIONS.items():
                    if pattern.search(sentence):
                        return name, line
    return None


def says_it_grows(lines: Sequence[Line], speaker: str) -> bool:
    return any(_GROWS.search(line.text[:1000].lower()) for line in own_lines(lines, speaker))
