"""Runs one micro-batch the way that was chosen for it."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

from oomcast.agent.guard.context import Kit
from oomcast.agent.guard.micro_batch import Work
from oomcast.agent.guard.planning.choice import CACHED, SPLIT, Choice
from oomcast.agent.guard.planning.planner import Part
from oomcast.agent.guard.splitting import known_losses
from oomcast.agent.guard.splitting.rows import Rows
from oomcast.agent.guard.techniques.gradient_cache import GradientCache
from oomcast.common.messages.text import text


class Passes:
    def __init__(self, kit: Kit) -> None:
        self._kit = kit
        self._cache: GradientCache | None = None
        self.part: Part | None = None  # the one under way, which is blamed for a failure

    def run(self, work: Work, rows: Rows, choice: Choice, last: bool) -> Any:
        """The loss, or None if every row was skipped. `last` is the step's last micro-batch."""
        kit, reduced = self._kit, False
        if choice.way == SPLIT:
            loss = self._split(work, rows, choice)
        elif choice.way == CACHED:
            loss = self._cached(work, rows, choice.parts[0])
        else:
            part = choice.parts[0]
            reduced = last and (not part.level.chunked or kit.ranks.reduces_lazy_outputs)
            with self._passing(part, rows.batch, reduced), kit.measuring(part):
                loss = work.run(rows.batch, 1.0, True)
        if last and not reduced:
            kit.ranks.reduce(kit.parameters())
        self.part = None
        return loss

    @contextlib.contextmanager
    def _passing(self, part: Part, batch: Any, reduce: bool = False) -> Iterator[None]:
        kit, self.part = self._kit, part
        room = kit.gauge.room() if part.level.chunked else 0
        with kit.ranks.passing(reduce), kit.means.applied(part.level, batch, room):
            yield

    def _split(self, work: Work, rows: Rows, choice: Choice) -> Any:
        kit, total = self._kit, None
        for part, weight in zip(choice.parts, choice.weights, strict=True):
            if not weight and not kit.ranks.lockstep:
                continue
            self.part = part
            batch = rows.take(part.rows, choice.trim)
            with self._passing(part, batch), kit.measuring(part):
                loss = work.run(batch, weight, part is choice.parts[-1])
            if weight:  # a mean over no labels is not a number
                total = loss if total is None else total + loss
        self._say("split", rows, len(choice.parts))
        return total

    def _cached(self, work: Work, rows: Rows, first: Part) -> Any:
        kit, size = self._kit, len(first.rows)
        if self._cache is None:
            vouched = kit.session.hollow or known_losses.rows_are_independent(kit.core)
            self._cache = GradientCache(kit.core, kit.config, kit.gauge.devices, vouched)

        def divide(call: Rows) -> list[list[int]]:
            return [[*range(call.count)][at : at + size] for at in range(0, call.count, size)]

        def watch(call: Rows, part: list[int]) -> Any:
            return kit.measuring(dataclasses.replace(first, shape=(len(part), first.shape[1])))

        with self._passing(first, rows.batch), self._cache.intercepting(divide):
            loss = work.run(rows.batch, 1.0, True)
            self._cache.replay(watch)
        self._say("cached", rows, len(divide(rows)))
        return loss

    def _say(self, means: str, rows: Rows, parts: int) -> None:
        log = self._kit.log
        values = {"step": log.step, "rows": rows.count, "length": rows.shape[1], "parts": parts}
        log.used(means, text(f"guard.{means}", **values))
