"""A pass that failed, and how the job ends when nothing is enough."""

from __future__ import annotations

import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch

from oomcast.agent import language
from oomcast.agent.guard.context import GuardContext
from oomcast.agent.guard.planning.planner import Part
from oomcast.agent.guard.splitting.rows import BatchRows
from oomcast.agent.guard.techniques import chunked_loss, deferred, logits
from oomcast.common.messages.text import Text, text

Blame = tuple[Text, list[int]]  # in words, and as indices into the dataset
_MAX_NAMED = 8


@dataclass
class FailedAttempt:
    """Holds the error as words, since the error itself holds the failed pass's tensors."""

    summary: str
    trace: str
    part: Part | None = None
    memory: bool = False
    technique: str = ""  # the one that turned out not to suit the job
    reason: Text = field(default_factory=lambda: text("guard.why_nothing"))  # if the job stops
    report: Callable[[], None] = lambda: None  # writes what was alive at the failure

    @property
    def cause(self) -> Text | str:
        return text("guard.inexact") if self.summary.startswith("UnsuitableError") else self.summary

    @classmethod
    def of(cls, error: Exception, part: Part | None = None, **fields: Any) -> FailedAttempt:
        summary = f"{type(error).__name__}: {error}".splitlines()[0][:200]
        return cls(summary, "".join(traceback.format_exception(error)), part, **fields)


def through_lazy_logits(error: Exception) -> bool:
    modules = {
        frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__)
    }
    return bool(modules & {module.__name__ for module in (deferred, logits, chunked_loss)})


def blame(rows: BatchRows, chosen: list[int] | None, indices: list[int], number: int) -> Blame:
    """`chosen` of a step's batch `number`, or else all its rows, longest first.

    `indices` are the dataset's. A preference pair is two rows of a batch, and one of those.
    """
    places = sorted(chosen or range(rows.count), key=lambda row: -rows.length([row]))
    length = rows.length(places[:1]) if rows.is_text else 0
    size = text("guard.tokens", length=length) if length else ""
    if indices and rows.count % len(indices) == 0:
        found = [*dict.fromkeys(indices[row % len(indices)] for row in places)]
        return text("guard.rows", rows=found[:_MAX_NAMED], size=size), found
    return text("guard.places", rows=places[:_MAX_NAMED], batch=number, size=size), []


def stop(
    context: GuardContext,
    failed: FailedAttempt | None,
    blamed: Blame,
    saved: str | None,
    orderly: bool,
) -> NoReturn:
    """Without a setback, this rank stops because another has to."""
    log, (what, rows) = context.log, blamed
    if saved:
        log.event("saved", text("guard.saved", path=saved))
    if failed is None:
        message = text("guard.stopped_elsewhere", step=log.step)
    elif failed.memory:
        failed.report()
        message = text("guard.stopped", step=log.step, rows=what, why=failed.reason)
    else:
        why = failed.reason
        message = text("guard.stopped_by", step=log.step, error=failed.cause, why=why)
    if failed:
        log.event("stopped", message, rows, out_of_memory=failed.memory)
    log.write_totals()
    if not orderly:
        context.ranks.abort()
    words = f"oomcast: {language.render(message)}"
    kind = RuntimeError if failed and not failed.memory else torch.cuda.OutOfMemoryError
    error = kind(f"{words}\n\n{failed.trace}" if failed else words)
    vars(error)["oomcast_reported"] = True
    raise error
