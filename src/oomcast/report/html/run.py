"""The page for a real run."""

from __future__ import annotations

import shlex

from oomcast.advice.verdict import Result
from oomcast.capture.file import Capture
from oomcast.capture.guard import Growth, GuardEvent
from oomcast.capture.job import Ended
from oomcast.capture.memory import Failure, Step
from oomcast.catalog.text import Text, text
from oomcast.report import run as words
from oomcast.report.html.memory import largest_tensors, pictures
from oomcast.report.html.page import Entry, Page, Panel, listed, render

MOST_EVENTS = 30


def summary(capture: Capture) -> list[Text]:
    """A capture with no end is cut off, or its job is still running."""
    if capture.last(Ended):
        return words.summary(capture)
    steps = max((step.step for step in capture.all(Step)), default=0)
    return [text("report.unfinished", steps=steps)]


def to_html(capture: Capture, language: str = "en") -> str:
    ended = capture.last(Ended)
    failures = capture.all(Failure) if ended and words.ran_out(capture) else []
    result = Result(capture, failure=min(failures, key=lambda f: f.steps_done, default=None))
    headline, *lead = summary(capture)
    events = [event.text for event in capture.all(GuardEvent)[:MOST_EVENTS]]
    panels = [
        *pictures(result),
        largest_tensors(result),
        listed("events", text("html.events"), events),
        listed("growth", text("html.why_it_grows"), [g.text for g in capture.all(Growth)[:3]]),
    ]
    if ended and failures and (step := words.next_step(capture)):
        entries = [Entry(step[0], code=[step[1]])]
        panels.append(Panel("next", text("explain.heading_next"), entries=entries))
    tone = "warn" if ended is None else "bad" if ended.exit_code else "good"
    page = Page(tone, headline, lead, shlex.join(result.started.command), panels=panels)
    return render([page], language)
