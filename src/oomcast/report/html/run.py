"""The page for a real run."""

from __future__ import annotations

import shlex

from oomcast.advice.verdict import Result
from oomcast.capture.file import Capture
from oomcast.capture.job import Ended
from oomcast.capture.memory import Failure
from oomcast.catalog.text import text
from oomcast.report import run as words
from oomcast.report.html.memory import largest_tensors, pictures
from oomcast.report.html.page import Entry, Page, Panel, listed, render


def to_html(capture: Capture, language: str = "en") -> str:
    ended = capture.last(Ended)
    failures = capture.all(Failure) if ended and words.ran_out(capture) else []
    result = Result(capture, failure=min(failures, key=lambda f: f.steps_done, default=None))
    panels = [listed("summary", *section) for section in words.sections(capture)]
    panels += [*pictures(result), largest_tensors(result)]
    if ended and failures and (step := words.next_step(capture)):
        entries = [Entry(step[0], code=[step[1]])]
        panels.append(Panel("next", text("explain.heading_next"), entries=entries))
    tone = "warn" if ended is None else "bad" if ended.exit_code else "good"
    page = Page(
        tone, words.headline(capture), (), shlex.join(result.started.command), panels=panels
    )
    return render([page], language)
