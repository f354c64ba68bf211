"""A pass that failed, and how the job ends when nothing is enough."""

from __future__ import annotations

import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import torch

from oomcast.catalog.text import Text, locale_language, text
from oomcast.guard.kit import Kit
from oomcast.guard.planner import Part


@dataclass
class Setback:
    """Holds the error as words, since the error itself holds the failed pass's tensors."""

    summary: str
    trace: str
    part: Part | None = None
    memory: bool = False
    means: str = ""  # the one that turned out not to suit the job
    reason: str = "guard.why_nothing"  # said if the job has to stop
    report: Callable[[], None] = lambda: None  # writes what was alive at the failure

    @classmethod
    def of(cls, error: Exception, part: Part | None = None, **fields: Any) -> Setback:
        summary = f"{type(error).__name__}: {error}".splitlines()[0][:200]
        return cls(summary, "".join(traceback.format_exception(error)), part, **fields)


def stop(
    kit: Kit, setback: Setback | None, what: Text, rows: list[int], saved: str | None, orderly: bool
) -> NoReturn:
    """Without a setback, this rank stops because another has to."""
    log = kit.log
    if saved:
        log.event("saved", text("guard.saved", path=saved))
    if setback is None:
        message = text("guard.stopped_elsewhere", step=log.step)
    elif setback.memory:
        setback.report()
        message = text("guard.stopped", step=log.step, rows=what, why=text(setback.reason))
    else:
        why = text(setback.reason)
        message = text("guard.stopped_by", step=log.step, error=setback.summary, why=why)
    if setback:
        log.event("stopped", message, rows)
    log.write_totals()
    if not orderly:
        kit.ranks.abort()
    words = f"oomcast: {message.render(locale_language())}"
    kind = RuntimeError if setback and not setback.memory else torch.cuda.OutOfMemoryError
    error = kind(f"{words}\n\n{setback.trace}" if setback else words)
    error.oomcast_reported = True
    raise error
