"""Turns a notebook's cells into one Python source.

A forecast reads the job's source, to see where a value goes and what catches an error. With a
source for each cell, as Jupyter has, it would lose a value that is passed to a function of another
cell.
"""

from __future__ import annotations

import ast
import contextlib
import linecache
import re
from collections.abc import Callable
from typing import NamedTuple

from oomcast.agent import frames
from oomcast.common.notebook import Cell

# These magics only time their code or hide its output. IPython would run that code under another
# file's name and swallow its exceptions, so they are taken off and the code runs as it stands.
_WRAPPER = re.compile(r"\s*%%(?:time|capture(?: +--\S+)*(?: +(?P<output>\w+))?)[ \t]*(?:\n|$)")
_TIMED_LINE = re.compile(r"^([ \t]*(?:[\w, ]+= *)?)%time +", re.MULTILINE)
# IPython drops empty lines at a cell's start. Colab also allows `#@title` above a cell's magic.
_PREAMBLE = re.compile(r"(?:[ \t]*(?:#.*)?\n)*")


class Part(NamedTuple):
    """One cell as Python, after as many empty lines as the whole source has before it."""

    source: str
    captured_as: str | None  # the variable in which `%%capture` keeps the cell's output


def assemble(file: str, cells: list[Cell], to_python: Callable[[str], str]) -> list[Part]:
    """Return the cells as parts of one source, which tracebacks and the forecast find as `file`."""
    parts, lines, starts = [], list[str](), []
    for cell in cells:
        python, captured_as = _as_python(cell.code, to_python)
        parts.append(Part("\n" * len(lines) + python, captured_as))
        starts.append((len(lines) + 1, cell.number))
        own = [f"{line}\n" for line in python.split("\n")]
        # A cell with a syntax error fails when its turn comes, and must not hide the others.
        lines += own if _parses(python) else [f"# {line}" for line in own]
    linecache.cache[file] = (0, None, lines, file)  # With no date, it is never read from disk.
    frames.notebook = frames.Notebook(file, starts)
    return parts


def _as_python(code: str, to_python: Callable[[str], str]) -> tuple[str, str | None]:
    """Rewrite a cell's magics as calls, and keep each line's number."""
    start, captured_as = _after_preamble(code, 0), None
    while wrapper := _WRAPPER.match(code, start):
        start, captured_as = _after_preamble(code, wrapper.end()), wrapper["output"] or captured_as
    body = code[start:]
    if not body.lstrip().startswith("%%"):
        body = _TIMED_LINE.sub(r"\1", body)
    with contextlib.suppress(SyntaxError):  # It is raised again when the cell runs.
        body = to_python(body)
    return "\n" * code.count("\n", 0, start) + body, captured_as


def _after_preamble(code: str, start: int) -> int:
    preamble = _PREAMBLE.match(code, start)
    return preamble.end() if preamble else start


def _parses(python: str) -> bool:
    try:
        ast.parse(python)
    except (SyntaxError, ValueError):
        return False
    return True
