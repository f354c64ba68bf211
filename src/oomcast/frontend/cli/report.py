"""The `oomcast report` command, which shows a capture again."""

from __future__ import annotations

from typing import Annotated

import typer

from oomcast.common.capture.file import Capture
from oomcast.common.messages.text import text
from oomcast.frontend.cli import options
from oomcast.frontend.plan.verdict import judge
from oomcast.frontend.report import plan_json, run
from oomcast.frontend.report.plan import print_result
from oomcast.frontend.report.snapshot import to_snapshot
from oomcast.frontend.report.terminal import clean, tell

_CAPTURE = typer.Argument(metavar="CAPTURE", help="From `oomcast plan --capture` or `oomcast run`.")
_SNAPSHOT = typer.Option(metavar="FILE", help="Write a snapshot for pytorch.org/memory_viz.")


def command(
    path: Annotated[str, _CAPTURE],
    html: options.Html = None,
    snapshot: Annotated[str | None, _SNAPSHOT] = None,
    json: options.Json = None,
    lang: options.Lang = "",
) -> None:
    """Show the report of a recorded forecast or run, or write it as HTML, JSON or a snapshot."""
    options.check_outputs(html, snapshot, json, inputs=[path])
    capture = Capture.load(path)
    result = judge(capture)
    real = result.started.mode == "run"
    if capture.damaged:
        tell(text("report.damaged", count=capture.damaged), lang)
    if snapshot is not None:
        options.write_output(snapshot, to_snapshot(result))
    options.write_html(html, *(("run", capture) if real else ("plan", result)))
    if json is not None:
        options.write_json(json, run.to_json(capture) if real else plan_json.to_json(result, lang))
    if options.STANDARD_OUTPUT in (html, snapshot, json):
        return
    if real:
        print(*(clean(line.render(lang)) for line in run.summary(capture)), sep="\n")
    else:
        print_result(result, lang)
    for written in filter(None, (html, snapshot)):
        tell(text("report.wrote", path=written), lang)
    if not (html or snapshot or json):
        tell(text("report.try_html"), lang)
