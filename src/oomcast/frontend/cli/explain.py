"""The `oomcast explain` command, which diagnoses a crash from its log or memory snapshot."""

from __future__ import annotations

import shutil
import sys
from typing import Annotated

import typer

from oomcast.common.errors import InputError
from oomcast.common.messages.text import text
from oomcast.frontend.cli import options
from oomcast.frontend.explain.inputs import Source, explain
from oomcast.frontend.report.explanation import to_json
from oomcast.frontend.report.explanation_text import to_markdown, to_terminal
from oomcast.frontend.report.terminal import console

MAX_WIDTH = 100


def command(
    files: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[FILE]...",
            show_default=False,
            help="Logs, threads, notebooks, configs or memory snapshots. Default: standard input.",
        ),
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="The model's name, folder or config.json, if the log lacks it."
        ),
    ] = None,
    markdown: Annotated[
        bool,
        typer.Option(
            "--markdown", help="Print Markdown to share, with home folders and secrets removed."
        ),
    ] = False,
    json: options.Json = None,
    html: options.Html = None,
    lang: options.Lang = "",
) -> None:
    """Say why a job ran out of memory, from its log or a PyTorch memory snapshot."""
    names = files or ["-"]
    options.check_outputs(
        json, html, "-" if markdown else None, inputs=[*names, "/dev/stdin", model or ""]
    )
    if "-" in names and sys.stdin is None:
        raise InputError(text("explain.empty"))
    if "-" in names and sys.stdin.isatty():
        print(text("explain.paste").render(lang), file=sys.stderr)
    sources: list[Source] = [sys.stdin.buffer if name == "-" else name for name in names]
    explanation = explain(sources, model)
    options.write_json(json, to_json(explanation, lang))
    options.write_html(html, "explanation", explanation)
    if markdown:
        print(to_markdown(explanation, lang), end="")
    elif options.STANDARD_OUTPUT not in (json, html):
        width = min(shutil.get_terminal_size((MAX_WIDTH, 0)).columns - 2, MAX_WIDTH)
        console().print(to_terminal(explanation, lang, width), soft_wrap=True)
