"""Picks the cheapest way to run one micro-batch: whole, split, or with cached gradients."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection
from dataclasses import dataclass

from oomcast.agent.guard.context import Kit
from oomcast.agent.guard.micro_batch import Work
from oomcast.agent.guard.planning.planner import Part, Planner, stretch
from oomcast.agent.guard.splitting import comparison
from oomcast.agent.guard.splitting.rows import Rows
from oomcast.agent.guard.splitting.validator import Judge, Verdict
from oomcast.common.messages.text import text

WHOLE, SPLIT, CACHED = "whole", "split", "cached"


@dataclass
class Choice:
    way: str
    parts: list[Part]  # when cached, the first only: each call of the model is divided like it
    weights: list[float] = dataclasses.field(default_factory=lambda: [1.0])
    trim: frozenset[str] = frozenset()


class Chooser:
    def __init__(self, kit: Kit) -> None:
        self._kit, self._judge = kit, Judge(kit)
        self.refused: set[str] = set() if kit.ranks.splits else {SPLIT}

    def choose(self, work: Work, rows: Rows, clean: bool, skipped: Collection[int]) -> Choice:
        kit = self._kit
        planner = kit.planner()
        if kit.ranks.lockstep:
            return self._agreed(work, rows, planner)
        if len(skipped) >= rows.count:
            return Choice(SPLIT, [], [])
        if not skipped and (planner.cheap(rows.shape) or rows.count == 1):
            return Choice(WHOLE, [planner.whole(rows)])
        if SPLIT not in self.refused and not kit.ranks.talks and rows.separable:
            verdict = self._judge.verdict(work, rows, clean)
            if verdict.weighting and not kit.ranks.talks:
                return self._split(rows, verdict, skipped)
        if skipped:
            return Choice(SPLIT, [], [])
        kit.log.once("whole", text("guard.not_split"))
        if CACHED not in self.refused and not kit.statistics:
            return self._cached(rows)
        return Choice(WHOLE, [planner.whole(rows)])

    def _split(self, rows: Rows, verdict: Verdict, skipped: Collection[int]) -> Choice:
        units = [unit for unit in rows.units(verdict.paired) if unit[0] not in skipped]
        planner = self._kit.planner(less=self._kit.missing_gradients())
        parts = planner.divide(rows, units, verdict.trim)
        weights = comparison.weights(rows, [part.rows for part in parts], str(verdict.weighting))
        return Choice(SPLIT, parts, weights, verdict.trim)

    def _cached(self, rows: Rows) -> Choice:
        kit, length = self._kit, rows.shape[1]
        outputs = kit.means.output_size(rows.shape)
        planner = kit.planner(less=kit.missing_gradients() + outputs)
        level = planner.level((1, length))
        fitting = (n for n in range(rows.count - 1, 1, -1) if planner.fits(level, (n, length)))
        count = next(fitting, 1)
        return Choice(CACHED, [Part([*range(count)], level, (count, length), count == 1)])

    def _agreed(self, work: Work, rows: Rows, planner: Planner) -> Choice:
        """Every pass is a collective, so all ranks run as many, and recompute the same layers."""
        ranks, ladder, whole = self._kit.ranks, self._kit.means.ladder, planner.whole(rows)
        crowded = rows.count > 1 and not planner.cheap(rows.shape)
        crowded_anywhere, strongest = ranks.agree([crowded, ladder.index(whole.level)])
        if crowded_anywhere and (verdict := self._agreed_verdict(work, rows)):
            parts = self._split(rows, verdict, ()).parts
            count, strongest = ranks.agree([len(parts), max(ladder.index(p.level) for p in parts)])
            parts = stretch(parts, count, rows, verdict.trim)
            parts = [dataclasses.replace(part, level=ladder[strongest]) for part in parts]
            real = [part.rows for part in parts if not part.filler]
            weights = comparison.weights(rows, real, str(verdict.weighting))
            return Choice(SPLIT, parts, weights + [0.0] * (count - len(real)), verdict.trim)
        if crowded_anywhere:
            self._kit.log.once("whole", text("guard.not_split"))
        return Choice(WHOLE, [dataclasses.replace(whole, level=ladder[strongest])])

    def _agreed_verdict(self, work: Work, rows: Rows) -> Verdict | None:
        # A part without images would skip the vision tower, and so its collectives.
        barred = SPLIT in self.refused or not rows.separable or rows.has_media or not rows.labelled
        new = not self._judge.remembers(work, rows)
        barred_anywhere, new_anywhere = self._kit.ranks.agree([barred, new])
        if barred_anywhere:
            return None
        verdict = self._judge.recognised(work, rows, afresh=bool(new_anywhere))
        return None if self._kit.ranks.agree([not verdict.known])[0] else verdict
