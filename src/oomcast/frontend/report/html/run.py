"""Builds the HTML page of a real run."""

from __future__ import annotations

import shlex

from oomcast.common.capture.file import Capture
from oomcast.common.capture.job import Ended
from oomcast.common.messages.text import text
from oomcast.frontend.plan.verdict import Result
from oomcast.frontend.report import run as words
from oomcast.frontend.report.html.memory import largest_tensors, pictures
from oomcast.frontend.report.html.page import Entry, Page, Panel, Tone, listed, render


def to_html(capture: Capture, language: str = "en") -> str:
    ended = capture.last(Ended)
    failure = capture.first_failure() if ended and words.ran_out(capture) else None
    result = Result(capture, failure=failure)
    panels = [listed("summary", *section) for section in words.sections(capture)]
    panels += [*pictures(result), largest_tensors(result)]
    if failure and (step := words.next_step(capture)):
        entries = [Entry(step[0], code=[step[1]])]
        panels.append(Panel("next", text("explain.heading_next"), entries=entries))
    tone: Tone = "warn" if ended is None else "bad" if ended.exit_code else "good"
    page = Page(
        tone, words.headline(capture), (), shlex.join(result.started.command), panels=panels
    )
    return render([page], language)
