"""Runs one micro-batch the way that was chosen for it."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

from oomcast.agent.guard.context import GuardContext
from oomcast.agent.guard.micro_batch import MicroBatch
from oomcast.agent.guard.planning.choice import CACHED, SPLIT, Strategy
from oomcast.agent.guard.planning.planner import Part
from oomcast.agent.guard.splitting import known_losses
from oomcast.agent.guard.splitting.rows import BatchRows
from oomcast.agent.guard.techniques.gradient_cache import GradientCache
from oomcast.common.messages.text import text


class PassRunner:
    def __init__(self, context: GuardContext) -> None:
        self._context = context
        self._cache: GradientCache | None = None
        self.part: Part | None = None  # the one under way, which is blamed for a failure

    def run(self, micro_batch: MicroBatch, rows: BatchRows, choice: Strategy, last: bool) -> Any:
        """The loss, or None if every row was skipped. `last` is the step's last micro-batch."""
        context, reduced = self._context, False
        if choice.way == SPLIT:
            loss = self._split(micro_batch, rows, choice)
        elif choice.way == CACHED:
            loss = self._cached(micro_batch, rows, choice.parts[0])
        else:
            part = choice.parts[0]
            reduced = last and (not part.level.chunked or context.ranks.reduces_lazy_outputs)
            with self._during_pass(part, rows.batch, reduced), context.measuring(part):
                loss = micro_batch.run(rows.batch, 1.0, True)
        if last and not reduced:
            context.ranks.reduce(context.parameters())
        self.part = None
        return loss

    @contextlib.contextmanager
    def _during_pass(self, part: Part, batch: Any, reduce: bool = False) -> Iterator[None]:
        context, self.part = self._context, part
        room = context.gauge.room() if part.level.chunked else 0
        with context.ranks.during_pass(reduce), context.techniques.applied(part.level, batch, room):
            yield

    def _split(self, micro_batch: MicroBatch, rows: BatchRows, choice: Strategy) -> Any:
        context, total = self._context, None
        for part, weight in zip(choice.parts, choice.weights, strict=True):
            if not weight and not context.ranks.lockstep:
                continue
            self.part = part
            batch = rows.take(part.rows, choice.trim)
            with self._during_pass(part, batch), context.measuring(part):
                loss = micro_batch.run(batch, weight, part is choice.parts[-1])
            if weight:  # a mean over no labels is not a number
                total = loss if total is None else total + loss
        self._say("split", rows, len(choice.parts))
        return total

    def _cached(self, micro_batch: MicroBatch, rows: BatchRows, first: Part) -> Any:
        context, size = self._context, len(first.rows)
        if self._cache is None:
            vouched = context.session.fake or known_losses.rows_are_independent(context.core)
            self._cache = GradientCache(
                context.core, context.config, context.gauge.devices, vouched
            )

        def divide(call: BatchRows) -> list[list[int]]:
            return [[*range(call.count)][at : at + size] for at in range(0, call.count, size)]

        def watch(call: BatchRows, part: list[int]) -> Any:
            return context.measuring(dataclasses.replace(first, shape=(len(part), first.shape[1])))

        with self._during_pass(first, rows.batch), self._cache.intercepting(divide):
            loss = micro_batch.run(rows.batch, 1.0, True)
            self._cache.replay(watch)
        self._say("cached", rows, len(divide(rows)))
        return loss

    def _say(self, technique: str, rows: BatchRows, parts: int) -> None:
        log = self._context.log
        values = {"step": log.step, "rows": rows.count, "length": rows.shape[1], "parts": parts}
        log.used(technique, text(f"guard.{technique}", **values))
