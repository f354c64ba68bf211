"""Picks the cheapest way to run one micro-batch: whole, split, or with cached gradients."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection
from dataclasses import dataclass

from oomcast.agent.guard.context import GuardContext
from oomcast.agent.guard.micro_batch import MicroBatch
from oomcast.agent.guard.planning.planner import Part, PartPlanner, stretch
from oomcast.agent.guard.splitting import comparison
from oomcast.agent.guard.splitting.rows import BatchRows
from oomcast.agent.guard.splitting.validator import SplitPolicy, SplitValidator
from oomcast.common.messages.text import text

WHOLE, SPLIT, CACHED = "whole", "split", "cached"


@dataclass
class Strategy:
    way: str
    parts: list[Part]  # when cached, the first only: each call of the model is divided like it
    weights: list[float] = dataclasses.field(default_factory=lambda: [1.0])
    trim: frozenset[str] = frozenset()


class StrategyChooser:
    def __init__(self, context: GuardContext) -> None:
        self._context, self._validator = context, SplitValidator(context)
        self.refused: set[str] = set() if context.ranks.splits else {SPLIT}

    def choose(
        self, micro_batch: MicroBatch, rows: BatchRows, clean: bool, skipped: Collection[int]
    ) -> Strategy:
        context = self._context
        planner = context.planner()
        if context.ranks.lockstep:
            return self._agreed(micro_batch, rows, planner)
        if len(skipped) >= rows.count:
            return Strategy(SPLIT, [], [])
        if not skipped and (planner.cheap(rows.shape) or rows.count == 1):
            return Strategy(WHOLE, [planner.whole(rows)])
        if SPLIT not in self.refused and not context.ranks.loss_uses_collectives and rows.separable:
            policy = self._validator.policy(micro_batch, rows, clean)
            if policy.weighting and not context.ranks.loss_uses_collectives:
                return self._split(rows, policy, skipped)
        if skipped:
            return Strategy(SPLIT, [], [])
        context.log.once("whole", text("guard.not_split"))
        if CACHED not in self.refused and not context.statistics:
            return self._cached(rows)
        return Strategy(WHOLE, [planner.whole(rows)])

    def _split(self, rows: BatchRows, policy: SplitPolicy, skipped: Collection[int]) -> Strategy:
        units = [unit for unit in rows.units(policy.paired) if unit[0] not in skipped]
        planner = self._context.planner(less=self._context.missing_gradients())
        parts = planner.divide(rows, units, policy.trim)
        weights = comparison.weights(rows, [part.rows for part in parts], str(policy.weighting))
        return Strategy(SPLIT, parts, weights, policy.trim)

    def _cached(self, rows: BatchRows) -> Strategy:
        context, length = self._context, rows.shape[1]
        outputs = context.techniques.output_size(rows.shape)
        planner = context.planner(less=context.missing_gradients() + outputs)
        level = planner.level((1, length))
        fitting = (n for n in range(rows.count - 1, 1, -1) if planner.fits(level, (n, length)))
        count = next(fitting, 1)
        return Strategy(CACHED, [Part([*range(count)], level, (count, length), count == 1)])

    def _agreed(self, micro_batch: MicroBatch, rows: BatchRows, planner: PartPlanner) -> Strategy:
        """Every pass is a collective, so all ranks run as many, and recompute the same layers."""
        ranks, ladder, whole = (
            self._context.ranks,
            self._context.techniques.ladder,
            planner.whole(rows),
        )
        crowded = rows.count > 1 and not planner.cheap(rows.shape)
        crowded_anywhere, strongest = ranks.agree([crowded, ladder.index(whole.level)])
        if crowded_anywhere and (policy := self._agreed_verdict(micro_batch, rows)):
            parts = self._split(rows, policy, ()).parts
            count, strongest = ranks.agree([len(parts), max(ladder.index(p.level) for p in parts)])
            parts = stretch(parts, count, rows, policy.trim)
            parts = [dataclasses.replace(part, level=ladder[strongest]) for part in parts]
            real = [part.rows for part in parts if not part.filler]
            weights = comparison.weights(rows, real, str(policy.weighting))
            return Strategy(SPLIT, parts, weights + [0.0] * (count - len(real)), policy.trim)
        if crowded_anywhere:
            self._context.log.once("whole", text("guard.not_split"))
        return Strategy(WHOLE, [dataclasses.replace(whole, level=ladder[strongest])])

    def _agreed_verdict(self, micro_batch: MicroBatch, rows: BatchRows) -> SplitPolicy | None:
        # A part without images would skip the vision tower, and so its collectives.
        barred = SPLIT in self.refused or not rows.separable or rows.has_media or not rows.labelled
        new = not self._validator.remembers(micro_batch, rows)
        barred_anywhere, new_anywhere = self._context.ranks.agree([barred, new])
        if barred_anywhere:
            return None
        policy = self._validator.recognised(micro_batch, rows, afresh=bool(new_anywhere))
        return None if self._context.ranks.agree([not policy.known])[0] else policy
