"""Picks the cheapest way to run one micro-batch: whole, split, or with cached gradients."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from oomcast.agent.guard.context import GuardContext
from oomcast.agent.guard.micro_batch import MicroBatch
from oomcast.agent.guard.planning.planner import Part, PartPlanner, stretch
from oomcast.agent.guard.splitting import comparison
from oomcast.agent.guard.splitting.rows import BatchRows, Side
from oomcast.agent.guard.splitting.validator import SplitPolicy, SplitValidator
from oomcast.common.messages.text import text
from oomcast.common.terms import Technique


@dataclass
class Strategy:
    """How one micro-batch will run. One whose rows are all skipped is split into no parts."""

    way: Literal["whole", "split", "cached"]
    parts: list[Part]  # If cached, there is only one, and every call of the model is cut like it.
    weights: list[float] = dataclasses.field(default_factory=lambda: [1.0])  # of the parts' losses
    trim: frozenset[Side] = frozenset()


class StrategyChooser:
    """Chooses each micro-batch's `Strategy`, from the free memory and what the loss allows."""

    def __init__(self, context: GuardContext) -> None:
        self._context = context
        self._validator = SplitValidator(context)
        self.refused: set[Technique] = set() if context.ranks.splits else {"split"}

    def choose(
        self, micro_batch: MicroBatch, rows: BatchRows, clean: bool, skipped: Collection[int]
    ) -> Strategy:
        """Run it whole if that is cheap, or else split it, or else cache its gradients.

        `clean` says that the step has no gradients yet. The rows in `skipped` are left out.
        """
        context = self._context
        planner = context.planner()
        if context.ranks.lockstep:
            return self._agreed(micro_batch, rows, planner)
        if len(skipped) >= rows.count:
            return Strategy("split", [], [])
        if not skipped and (planner.cheap(rows.shape) or rows.count == 1):
            return Strategy("whole", [planner.whole(rows)])
        if (
            "split" not in self.refused
            and not context.ranks.loss_uses_collectives
            and rows.separable
        ):
            policy = self._validator.policy(micro_batch, rows, clean)
            if policy.weighting and not context.ranks.loss_uses_collectives:
                return self._split(rows, policy, skipped)
        if skipped:  # The rest cannot be separated from the rows that are left out.
            return Strategy("split", [], [])
        context.log.once("whole", text("guard.not_split"))
        if "cached" not in self.refused and not context.statistics:
            return self._cached(rows)
        return Strategy("whole", [planner.whole(rows)])

    def _split(self, rows: BatchRows, policy: SplitPolicy, skipped: Collection[int]) -> Strategy:
        units = [unit for unit in rows.units(policy.paired) if unit[0] not in skipped]
        planner = self._context.planner(less=self._context.missing_gradients())
        parts = planner.divide(rows, units, policy.trim)
        weights = comparison.weights(rows, [part.rows for part in parts], str(policy.weighting))
        return Strategy("split", parts, weights, policy.trim)

    def _cached(self, rows: BatchRows) -> Strategy:
        """Gradient caching, with as many rows at a time as fit beside the cached outputs."""
        context, length = self._context, rows.shape[1]
        outputs = context.techniques.output_size(rows.shape)
        planner = context.planner(less=context.missing_gradients() + outputs)
        level = planner.level((1, length))
        fitting = (n for n in range(rows.count - 1, 1, -1) if planner.fits(level, (n, length)))
        count = next(fitting, 1)
        return Strategy("cached", [Part([*range(count)], level, (count, length), count == 1)])

    def _agreed(self, micro_batch: MicroBatch, rows: BatchRows, planner: PartPlanner) -> Strategy:
        """The strategy under FSDP or DeepSpeed, where every pass is a collective.

        All ranks must run the same number of passes, and checkpoint the same layers.
        """
        ranks = self._context.ranks
        ladder = self._context.techniques.ladder
        whole = planner.whole(rows)
        crowded = rows.count > 1 and not planner.cheap(rows.shape)
        crowded_anywhere, strongest = ranks.agree([crowded, ladder.index(whole.level)])
        if crowded_anywhere and (policy := self._agreed_policy(micro_batch, rows)):
            parts = self._split(rows, policy, ()).parts
            count, strongest = ranks.agree([len(parts), max(ladder.index(p.level) for p in parts)])
            parts = stretch(parts, count, rows, policy.trim)
            parts = [dataclasses.replace(part, level=ladder[strongest]) for part in parts]
            real = [part.rows for part in parts if not part.filler]
            weights = comparison.weights(rows, real, str(policy.weighting))
            return Strategy("split", parts, weights + [0.0] * (count - len(real)), policy.trim)
        if crowded_anywhere:
            self._context.log.once("whole", text("guard.not_split"))
        return Strategy("whole", [dataclasses.replace(whole, level=ladder[strongest])])

    def _agreed_policy(self, micro_batch: MicroBatch, rows: BatchRows) -> SplitPolicy | None:
        """This rank's policy, if every rank has recognised its loss and can split its batch."""
        # A part without images would skip the vision tower, and so its collectives.
        barred = (
            "split" in self.refused or not rows.separable or rows.has_media or not rows.labelled
        )
        new = not self._validator.remembers(micro_batch, rows)
        barred_anywhere, new_anywhere = self._context.ranks.agree([barred, new])
        if barred_anywhere:
            return None
        policy = self._validator.recognised(micro_batch, rows, afresh=bool(new_anywhere))
        return None if self._context.ranks.agree([not policy.known])[0] else policy
