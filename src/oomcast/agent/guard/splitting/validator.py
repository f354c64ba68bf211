"""Decides whether a job's batches may be split, how parts are weighted, and what is trimmed."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import torch

from oomcast.agent.guard import nested
from oomcast.agent.guard.context import Kit
from oomcast.agent.guard.micro_batch import Work, on_update, refuse_update
from oomcast.agent.guard.splitting import comparison, known_losses
from oomcast.agent.guard.splitting.comparison import Sketch
from oomcast.agent.guard.splitting.rows import Rows
from oomcast.agent.guard.state import discard_gradients, is_out_of_memory, without_noise
from oomcast.common.messages.text import text

_MOST_TRIES = 3  # at a check that overflows or does not fit, and so shows nothing


@dataclasses.dataclass
class Verdict:
    weighting: str | None = None  # None: the batch must reach the loss whole
    paired: bool = False
    trim: frozenset[str] = frozenset()
    known: bool = False
    seen: frozenset[str] | None = None  # how the checked rows differed; None: it holds for all


class NeedsCleanStartError(Exception):
    """A check runs backward passes of its own, so the step's gradients must go first."""


class Judge:
    def __init__(self, kit: Kit) -> None:
        self._kit = kit
        self._verdicts: dict[Any, Verdict] = {}
        self._inconclusive: list[int] = []  # the steps at which a check showed nothing

    def remembers(self, work: Work, rows: Rows) -> bool:
        return _key(work, rows) in self._verdicts

    def recognised(self, work: Work, rows: Rows, afresh: bool = False) -> Verdict:
        """Without a check, and so with one forward pass at the most."""
        key = _key(work, rows)
        if afresh or key not in self._verdicts:
            self._verdicts[key] = self._recognise(work, rows)
        return self._verdicts[key]

    def verdict(self, work: Work, rows: Rows, clean: bool) -> Verdict:
        """`clean` says that the step has no gradients yet."""
        kit, verdict = self._kit, self.recognised(work, rows)
        wanted = rows.padded_sides - verdict.trim if verdict.known else _differences(rows)
        if verdict.seen is None or wanted <= verdict.seen:
            return verdict
        if kit.session.hollow:
            kit.log.assume(text("guard.assumed_untrimmed" if verdict.known else "guard.assumed"))
            return verdict
        tired = len(self._inconclusive) >= _MOST_TRIES or kit.log.step in self._inconclusive
        if not tired and not kit.ranks.talks:
            if not clean:
                raise NeedsCleanStartError
            if found := self._check(work, rows, verdict):
                found.seen = None if found.weighting is None else verdict.seen | wanted
                self._verdicts[_key(work, rows)] = found
                return found
            self._inconclusive.append(kit.log.step)
        return verdict if verdict.known else Verdict()

    def _recognise(self, work: Work, rows: Rows) -> Verdict:
        model, found = self._kit.model, None
        if self._kit.statistics or known_losses.routes_with_a_loss(model):
            return Verdict()
        if known_losses.rows_are_independent(model):
            with self._rehearsing(work, rows), self._tolerating():
                found = known_losses.recognise(model, rows, work.constant, work.forward)
        fixed_width = known_losses.depends_on_width(model)
        if found is None:
            return Verdict(seen=frozenset())
        trim = frozenset({"right"} if found.causal and not fixed_width else ())
        return Verdict(found.weighting, False, trim, True, None if fixed_width else frozenset())

    def _check(self, work: Work, rows: Rows, earlier: Verdict) -> Verdict | None:
        """None when it could not be told."""
        pairings = [False] if earlier.known or rows.count % 2 or rows.count < 4 else [False, True]
        for paired in pairings:
            with self._rehearsing(work, rows), without_noise(self._kit.model):
                try:
                    found = self._compare(work, rows, paired, earlier)
                except Exception as error:  # a loss need not work on any rows that it is given
                    if is_out_of_memory(error):
                        return None
                    continue
                finally:
                    discard_gradients(self._kit.model)
            if found is None or found.weighting:
                return found
        return earlier if earlier.known else Verdict()

    def _compare(self, work: Work, rows: Rows, paired: bool, earlier: Verdict) -> Verdict | None:
        sample = comparison.sample(rows, paired, self._kit.config)
        everything = [*range(sample.count)]
        wary = comparison.Wary()
        measure = functools.partial(self._measure, work, wary)
        whole = measure(sample.take(everything))
        if not whole.telling:
            return None
        weighting = earlier.weighting
        if not earlier.known:
            errors = comparison.weighting_errors(sample, paired, whole, measure)
            weighting = min(errors, key=lambda name: errors[name])
            if errors[weighting] > wary.tolerance:
                return Verdict()
        trim = set(earlier.trim - sample.padded_sides if not earlier.known else earlier.trim)
        fixed_width = known_losses.depends_on_width(self._kit.model)
        for side in sorted(() if fixed_width else sample.padded_sides - trim):
            errors = comparison.weighting_errors(sample, paired, whole, measure, frozenset({side}))
            if errors[str(weighting)] <= wary.tolerance:
                trim.add(side)
        return Verdict(weighting, paired, frozenset(trim), earlier.known)

    def _measure(self, work: Work, wary: comparison.Wary, batch: Any) -> Sketch:
        with wary:
            loss = work.run(batch, 1.0, False)
        sketch = Sketch.of(float(loss), [parameter.grad for parameter in self._kit.parameters()])
        discard_gradients(self._kit.model)
        return sketch

    @contextlib.contextmanager
    def _rehearsing(self, work: Work, rows: Rows) -> Iterator[None]:
        """Passes that use little memory, and of which nothing remains."""
        kit = self._kit
        snapshot = kit.snapshot(work)
        level = dataclasses.replace(kit.means.ladder[-1], offload=False)
        if kit.ranks.lockstep:
            level = dataclasses.replace(level, recompute=0)
        try:
            with (
                kit.ranks.silence(),
                on_update(refuse_update),
                kit.means.applied(level, rows.batch, kit.gauge.room(), say=False),
            ):
                yield
        finally:
            snapshot.restore()
            torch.clear_autocast_cache()

    @contextlib.contextmanager
    def _tolerating(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the probe is ours, so its failure is not the job's
            if self._kit.ranks.lockstep and is_out_of_memory(error):
                raise


def _key(work: Work, rows: Rows) -> Any:
    names = [name for name, _ in nested.leaves(rows.batch)]
    return *names, work.constant is None


def _differences(rows: Rows) -> frozenset[str]:
    return frozenset({"rows", *rows.traits, *rows.padded_sides})
