"""Declares the options that several commands share, and writes the files that they name."""

from __future__ import annotations

import importlib
import json
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer
from typer.models import OptionInfo

from oomcast.common.errors import InputError
from oomcast.common.messages.text import LANGUAGES, Text, locale_language, text
from oomcast.common.terms import Language
from oomcast.frontend.report.json_values import to_plain

STANDARD_OUTPUT = "-"
_language: Language | None = None


def language() -> Language:
    """Return the language of this invocation: that of `--lang`, or else the locale's."""
    return _language or locale_language()


def choose_language(value: str) -> Language:
    """Remember the value of `--lang`, so that errors are in that language too."""
    global _language
    _language = next((code for code in LANGUAGES if code == value[:2].lower()), None)
    if value and _language is None:
        raise InputError(text("cli.language", value=value, known=LANGUAGES))
    return language()


def option(names: str, metavar: str | None, help: str) -> OptionInfo:
    """Declare an option. `names` holds its spellings, with spaces between them."""
    info: OptionInfo = typer.Option(*names.split(), metavar=metavar, help=help, show_default=False)
    return info


# Declare as `lang: Lang = ""`. The command receives "en" or "zh".
Lang = Annotated[
    str,
    typer.Option(
        "--lang",
        metavar="en|zh",
        callback=choose_language,
        autocompletion=lambda: list(LANGUAGES),
        is_eager=True,
        show_default=False,
        help="The report's language. Default: the locale's.",
    ),
]
Json = Annotated[
    str | None,
    typer.Option("--json", metavar="FILE", help="Write the answer as JSON; - for standard output."),
]
Html = Annotated[
    str | None,
    typer.Option("--html", metavar="FILE", help="Write the report as one offline HTML page."),
]


def check_outputs(*outputs: str | Path | None, inputs: Iterable[str | Path] = ()) -> None:
    """Refuse, before any work, an output that cannot be written or would destroy an input.

    `inputs` may be all the words of a command: those that name no file are ignored.
    """
    named = [str(output) for output in outputs if output is not None]
    if named.count(STANDARD_OUTPUT) > 1:
        raise InputError(text("cli.output_twice", path=STANDARD_OUTPUT))
    files = [output for output in named if output != STANDARD_OUTPUT]
    sources = [name for word in inputs for name in (str(word), str(word).partition("=")[2])]
    for index, output in enumerate(files):
        if problem := _why_unwritable(output):
            raise InputError(text("cli.unwritable", path=output, reason=problem))
        if os.path.isfile(output) and any(_same_file(output, source) for source in sources):
            raise InputError(text("cli.output_is_input", path=output))
        if os.path.realpath(output) in map(os.path.realpath, files[:index]):
            raise InputError(text("cli.output_twice", path=output))


def _why_unwritable(path: str) -> Text | None:
    folder = os.path.dirname(os.path.abspath(path))
    if not path or path.endswith(os.sep) or os.path.isdir(path):
        return text("cli.is_folder")
    if not os.path.isdir(folder):
        return text("cli.no_folder", folder=folder)
    if not os.access(path if os.path.exists(path) else folder, os.W_OK):
        return text("cli.no_permission")
    return None


def _same_file(first: str, second: str) -> bool:
    try:
        return os.path.samefile(first, second)
    except (OSError, ValueError):
        return False


def write_output(target: str | Path, content: str | bytes) -> None:
    """Write to the file `target`, or to standard output if it is "-"."""
    data = content.encode(errors="replace") if isinstance(content, str) else content
    if str(target) == STANDARD_OUTPUT:
        sys.stdout.flush()
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()
        return
    try:
        Path(target).write_bytes(data)
    except OSError as error:
        raise InputError(text("cli.unwritable", path=str(target), reason=error.strerror)) from error


def write_html(target: str | None, page: str, answer: object) -> None:
    """Write the HTML report, if there is a target.

    `page` names a module of `report.html`, which is slow to import and so is imported only here.
    """
    if target is not None:
        module = importlib.import_module(f"oomcast.frontend.report.html.{page}")
        write_output(target, module.to_html(answer, language()))


def write_json(target: str | Path | None, answer: object) -> None:
    """Write the answer as JSON, if there is a target."""
    if target is not None:
        plain = to_plain(answer, language())
        write_output(target, json.dumps(plain, indent=2, ensure_ascii=False, default=str) + "\n")
