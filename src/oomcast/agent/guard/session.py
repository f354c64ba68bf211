"""How the guard was switched on in this process, and how it says what it did."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterable
from typing import Any

from oomcast.agent import language
from oomcast.common.capture.guard import GuardEvent, GuardTotals
from oomcast.common.capture.job import Note
from oomcast.common.capture.request import Request
from oomcast.common.messages.text import Text, text

_MAX_REDONE = 20  # steps that are named; the totals count the rest


def _print(record: Any) -> None:
    if isinstance(record, GuardEvent):
        language.say(record.text)


@dataclasses.dataclass
class GuardSession:
    write: Callable[[Any], None] = _print
    skip_rows: bool = False
    watch_only: bool = False
    fake: bool = False  # a dry run: tensors have no values, and the other ranks do not exist
    memory_limit: int | None = None
    # The dataset's rows in the micro-batch at a `MicroBatch.place`, if they are known.
    locate: Callable[[int], list[int]] = lambda place: []
    # Notes what is alive at a failure. The result writes that down, should the job then stop.
    examine: Callable[[BaseException], Callable[[], None]] = lambda error: lambda: None
    on_redo: Callable[[], None] = lambda: None

    @classmethod
    def of(cls, request: Request) -> GuardSession:
        return cls(
            skip_rows=bool(request.guard_options.get("skip_rows")),
            watch_only=bool(request.guard_options.get("watch_only")),
            fake=request.gpu_spec is not None and not request.compute,
            memory_limit=request.memory_limit,
        )


installed: GuardSession | None = None


def current(skip_rows: bool = False) -> GuardSession:
    session = installed or GuardSession()
    return dataclasses.replace(session, skip_rows=session.skip_rows or skip_rows)


class GuardLog:
    def __init__(self, session: GuardSession) -> None:
        self.step = 1
        self.counts: collections.Counter[str] = collections.Counter()
        self._session = session
        self._rank = int(os.environ.get("RANK", 0))
        self._said: set[str] = set()
        self._in_step: set[str] = set()
        self._redone: set[int] = set()
        self._steps = 0

    def used(self, technique: str, message: Text) -> None:
        self._in_step.add(technique)
        self.once(technique, message)

    def once(self, kind: str, message: Text) -> None:
        if message.id not in self._said:
            self._said.add(message.id)
            self._write(GuardEvent(kind, message, self.step, self._rank))

    def event(
        self, kind: str, message: Text, rows: Iterable[int] = (), out_of_memory: bool = False
    ) -> None:
        self.counts[kind] += 1
        self._write(GuardEvent(kind, message, self.step, self._rank, list(rows), out_of_memory))

    def redo(self) -> None:
        self.counts["redo"] += 1
        if self.step not in self._redone and len(self._redone) < _MAX_REDONE:
            self._redone.add(self.step)
            self._write(
                GuardEvent("redo", text("guard.redo", step=self.step), self.step, self._rank)
            )

    def assume(self, message: Text) -> None:
        if message.id not in self._said:
            self._said.add(message.id)
            self._write(Note("assumption", message))

    def end_step(self) -> None:
        self.step += 1
        self._steps += 1
        self.tally()

    def tally(self) -> None:
        """At the end of a step, or of an evaluation."""
        self.counts.update(self._in_step)
        if self._in_step:
            self._in_step.clear()
            self.write_totals()

    def write_totals(self) -> None:
        self._write(GuardTotals(self._rank, self._steps, dict(self.counts)))

    def _write(self, record: Any) -> None:
        with contextlib.suppress(OSError):  # a full disk must not cost the job
            self._session.write(record)
