"""Opens `explain`'s inputs, tells logs from snapshots, and explains them together."""

from __future__ import annotations

import os
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import IO, cast

from oomcast.common.errors import InputError
from oomcast.common.messages.text import text
from oomcast.frontend.decoding import BLOCK
from oomcast.frontend.explain.answer import Explanation
from oomcast.frontend.explain.log import explain_lines
from oomcast.frontend.explain.model import given_model
from oomcast.frontend.explain.parse.lines import Line, read_lines
from oomcast.frontend.explain.parse.source import read_excerpt

Source = str | os.PathLike[str] | IO[bytes]
_CAPTURE = b'{"format":"oomcast-capture"'


def explain(sources: Sequence[Source], model: str | None = None) -> Explanation:
    """Explain the failures in logs and snapshots.

    The logs are read as one, so a config in one file applies to a failure in another.
    """
    dimensions = given_model(model) if model else None
    explanation, lines = Explanation([]), list[Line]()
    for source in sources:
        with _opened(source) as (file, head, name):
            if head.startswith(_CAPTURE):
                raise InputError(text("explain.capture", name=name))
            is_pickle = head[:1] == b"\x80" and head[1:2] in b"\2\3\4\5"
            if is_pickle or name.endswith((".pickle", ".pkl")):
                # Imported here so that a log does not wait for `pickle`.
                from oomcast.frontend.explain.snapshot.analysis import explain_snapshot
                from oomcast.frontend.explain.snapshot.reader import read_snapshot

                explanation.failures.append(explain_snapshot(read_snapshot(file, head, name)))
            elif head:
                excerpt = read_excerpt(file, head, name)
                label = _label(name, sources)
                lines += read_lines(excerpt.runs, label, len(lines))
                if excerpt.overflowed:
                    explanation.notes.append(text("explain.overflowed", name=name))
    logged = explain_lines(lines, dimensions)
    explanation.failures += logged.failures
    explanation.notes += logged.notes
    if not explanation.failures:
        raise InputError(text("explain.no_failure" if lines else "explain.empty"))
    return explanation


def _label(name: str, sources: Sequence[Source]) -> str:
    """Name a file for quotes: not at all if it is alone, and by its path if names repeat."""
    names = [os.path.basename(s) for s in sources if isinstance(s, (str, os.PathLike))]
    short = os.path.basename(name)
    return "" if len(sources) == 1 else name if names.count(short) > 1 else short


@contextmanager
def _opened(source: Source) -> Iterator[tuple[IO[bytes], bytes, str]]:
    """Open a source, unzipping it if need be. Gives the file, its first block and its name."""
    name = os.fspath(source) if isinstance(source, (str, os.PathLike)) else "stdin"
    try:
        with ExitStack() as stack:
            file = (
                stack.enter_context(open(source, "rb"))
                if isinstance(source, (str, os.PathLike))
                else source
            )
            if hasattr(file, "peek") and file.peek(2)[:2] == b"\x1f\x8b":
                import gzip

                file = cast(IO[bytes], stack.enter_context(gzip.open(file)))
            yield file, file.read(BLOCK), name
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or str(error)
        raise InputError(text("capture.unreadable", path=name, reason=reason)) from error
