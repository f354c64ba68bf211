"""Runs one micro-batch by the strategy that was chosen for it: whole, split or cached."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator

import torch

from oomcast.agent.guard.context import GuardContext
from oomcast.agent.guard.micro_batch import MicroBatch
from oomcast.agent.guard.planning.choice import Strategy
from oomcast.agent.guard.planning.planner import Part
from oomcast.agent.guard.splitting import known_losses
from oomcast.agent.guard.splitting.rows import BatchRows
from oomcast.agent.guard.techniques.gradient_cache import GradientCache
from oomcast.common.messages.text import text
from oomcast.common.terms import Technique


class PassRunner:
    """Runs the forward and backward passes of a micro-batch, and measures their memory."""

    def __init__(self, context: GuardContext) -> None:
        self._context = context
        self._cache: GradientCache | None = None
        self.part: Part | None = None  # the one under way, which is blamed for a failure

    def run(
        self, micro_batch: MicroBatch, rows: BatchRows, strategy: Strategy, last: bool
    ) -> torch.Tensor | None:
        """Run a micro-batch, and return its loss, or None if every row was skipped.

        If it is the step's `last`, the gradients are then reduced over the ranks.
        """
        context = self._context
        reduced = False
        if strategy.way == "split":
            loss = self._split(micro_batch, rows, strategy)
        elif strategy.way == "cached":
            loss = self._cached(micro_batch, rows, strategy.parts[0])
        else:
            part = strategy.parts[0]
            reduced = last and (not part.level.chunked or context.ranks.reduces_lazy_outputs)
            with self._during_pass(part, rows.batch, reduced), context.measuring(part):
                loss = micro_batch.run(rows.batch, 1.0, True)
        if last and not reduced:
            context.ranks.reduce(context.parameters())
        self.part = None
        return loss

    @contextlib.contextmanager
    def _during_pass(self, part: Part, batch: object, reduce: bool = False) -> Iterator[None]:
        """Apply a part's techniques. With `reduce`, its backward pass reduces the gradients."""
        context = self._context
        self.part = part
        room = context.gauge.room() if part.level.chunked else 0
        with context.ranks.during_pass(reduce), context.techniques.applied(part.level, batch, room):
            yield

    def _split(
        self, micro_batch: MicroBatch, rows: BatchRows, strategy: Strategy
    ) -> torch.Tensor | None:
        context = self._context
        total: torch.Tensor | None = None
        for part, weight in zip(strategy.parts, strategy.weights, strict=True):
            if not weight and not context.ranks.lockstep:
                continue
            self.part = part
            batch = rows.take(part.rows, strategy.trim)
            with self._during_pass(part, batch), context.measuring(part):
                loss = micro_batch.run(batch, weight, part is strategy.parts[-1])
            if weight:  # A mean over no labels is NaN.
                total = loss if total is None else total + loss
        self._log_use("split", rows, len(strategy.parts))
        return total

    def _cached(self, micro_batch: MicroBatch, rows: BatchRows, first: Part) -> torch.Tensor:
        context, size = self._context, len(first.rows)
        if self._cache is None:
            independent = context.session.fake or known_losses.rows_are_independent(context.core)
            self._cache = GradientCache(
                context.core, context.config, context.gauge.devices, independent
            )

        def divide(call: BatchRows) -> list[list[int]]:
            return [[*range(call.count)][at : at + size] for at in range(0, call.count, size)]

        def measure(call: BatchRows, part: list[int]) -> contextlib.AbstractContextManager[None]:
            return context.measuring(dataclasses.replace(first, shape=(len(part), first.shape[1])))

        with self._during_pass(first, rows.batch), self._cache.intercepting(divide):
            loss: torch.Tensor = micro_batch.run(rows.batch, 1.0, True)
            self._cache.replay(measure)
        self._log_use("cached", rows, len(divide(rows)))
        return loss

    def _log_use(self, technique: Technique, rows: BatchRows, parts: int) -> None:
        log = self._context.log
        values = {"step": log.step, "rows": rows.count, "length": rows.shape[1], "parts": parts}
        log.used(technique, text(f"guard.{technique}", **values))
