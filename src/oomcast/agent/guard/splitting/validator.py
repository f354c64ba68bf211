"""Decides whether a job's batches may be split, how parts are weighted, and what is trimmed."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import torch

from oomcast.agent.guard import nested
from oomcast.agent.guard.context import GuardContext
from oomcast.agent.guard.micro_batch import MicroBatch, on_update, refuse_update
from oomcast.agent.guard.splitting import comparison, known_losses
from oomcast.agent.guard.splitting.comparison import GradientSketch
from oomcast.agent.guard.splitting.rows import BatchRows
from oomcast.agent.guard.state import discard_gradients, is_out_of_memory, without_noise
from oomcast.common.messages.text import text

_MAX_TRIES = 3  # at a check that overflows or does not fit, and so shows nothing


@dataclasses.dataclass
class SplitPolicy:
    weighting: str | None = None  # None: the batch must reach the loss whole
    paired: bool = False
    trim: frozenset[str] = frozenset()
    known: bool = False
    seen: frozenset[str] | None = None  # how the checked rows differed; None: it holds for all


class NeedsCleanStartError(Exception):
    """A check runs backward passes of its own, so the step's gradients must go first."""


class SplitValidator:
    def __init__(self, context: GuardContext) -> None:
        self._context = context
        self._verdicts: dict[Any, SplitPolicy] = {}
        self._inconclusive: list[int] = []  # the steps at which a check showed nothing

    def remembers(self, micro_batch: MicroBatch, rows: BatchRows) -> bool:
        return _key(micro_batch, rows) in self._verdicts

    def recognised(
        self, micro_batch: MicroBatch, rows: BatchRows, afresh: bool = False
    ) -> SplitPolicy:
        """Without a check, and so with one forward pass at the most."""
        key = _key(micro_batch, rows)
        if afresh or key not in self._verdicts:
            self._verdicts[key] = self._recognise(micro_batch, rows)
        return self._verdicts[key]

    def policy(self, micro_batch: MicroBatch, rows: BatchRows, clean: bool) -> SplitPolicy:
        """`clean` says that the step has no gradients yet."""
        context, policy = self._context, self.recognised(micro_batch, rows)
        wanted = rows.padded_sides - policy.trim if policy.known else _differences(rows)
        if policy.seen is None or wanted <= policy.seen:
            return policy
        if context.session.fake:
            context.log.assume(text("guard.assumed_untrimmed" if policy.known else "guard.assumed"))
            return policy
        tired = len(self._inconclusive) >= _MAX_TRIES or context.log.step in self._inconclusive
        if not tired and not context.ranks.loss_uses_collectives:
            if not clean:
                raise NeedsCleanStartError
            if found := self._check(micro_batch, rows, policy):
                found.seen = None if found.weighting is None else policy.seen | wanted
                self._verdicts[_key(micro_batch, rows)] = found
                return found
            self._inconclusive.append(context.log.step)
        return policy if policy.known else SplitPolicy()

    def _recognise(self, micro_batch: MicroBatch, rows: BatchRows) -> SplitPolicy:
        model, found = self._context.model, None
        if self._context.statistics or known_losses.routes_with_a_loss(model):
            return SplitPolicy()
        if known_losses.rows_are_independent(model):
            with self._rehearsing(micro_batch, rows), self._tolerating():
                found = known_losses.recognise(
                    model, rows, micro_batch.constant, micro_batch.forward
                )
        fixed_width = known_losses.depends_on_width(model)
        if found is None:
            return SplitPolicy(seen=frozenset())
        trim = frozenset({"right"} if found.causal and not fixed_width else ())
        return SplitPolicy(found.weighting, False, trim, True, None if fixed_width else frozenset())

    def _check(
        self, micro_batch: MicroBatch, rows: BatchRows, earlier: SplitPolicy
    ) -> SplitPolicy | None:
        """None when it could not be told."""
        pairings = [False] if earlier.known or rows.count % 2 or rows.count < 4 else [False, True]
        for paired in pairings:
            with self._rehearsing(micro_batch, rows), without_noise(self._context.model):
                try:
                    found = self._compare(micro_batch, rows, paired, earlier)
                except Exception as error:  # a loss need not work on any rows that it is given
                    if is_out_of_memory(error):
                        return None
                    continue
                finally:
                    discard_gradients(self._context.model)
            if found is None or found.weighting:
                return found
        return earlier if earlier.known else SplitPolicy()

    def _compare(
        self, micro_batch: MicroBatch, rows: BatchRows, paired: bool, earlier: SplitPolicy
    ) -> SplitPolicy | None:
        sample = comparison.sample(rows, paired, self._context.config)
        everything = [*range(sample.count)]
        tolerance = comparison.ToleranceMode()
        measure = functools.partial(self._measure, micro_batch, tolerance)
        whole = measure(sample.take(everything))
        if not whole.is_conclusive:
            return None
        weighting = earlier.weighting
        if not earlier.known:
            errors = comparison.weighting_errors(sample, paired, whole, measure)
            weighting = min(errors, key=lambda name: errors[name])
            if errors[weighting] > tolerance.tolerance:
                return SplitPolicy()
        trim = set(earlier.trim - sample.padded_sides if not earlier.known else earlier.trim)
        fixed_width = known_losses.depends_on_width(self._context.model)
        for side in sorted(() if fixed_width else sample.padded_sides - trim):
            errors = comparison.weighting_errors(sample, paired, whole, measure, frozenset({side}))
            if errors[str(weighting)] <= tolerance.tolerance:
                trim.add(side)
        return SplitPolicy(weighting, paired, frozenset(trim), earlier.known)

    def _measure(
        self, micro_batch: MicroBatch, tolerance: comparison.ToleranceMode, batch: Any
    ) -> GradientSketch:
        with tolerance:
            loss = micro_batch.run(batch, 1.0, False)
        sketch = GradientSketch.of(
            float(loss), [parameter.grad for parameter in self._context.parameters()]
        )
        discard_gradients(self._context.model)
        return sketch

    @contextlib.contextmanager
    def _rehearsing(self, micro_batch: MicroBatch, rows: BatchRows) -> Iterator[None]:
        """Passes that use little memory, and of which nothing remains."""
        context = self._context
        snapshot = context.snapshot(micro_batch)
        level = dataclasses.replace(context.techniques.ladder[-1], offload=False)
        if context.ranks.lockstep:
            level = dataclasses.replace(level, recompute=0)
        try:
            with (
                context.ranks.silence(),
                on_update(refuse_update),
                context.techniques.applied(level, rows.batch, context.gauge.room(), say=False),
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
            if self._context.ranks.lockstep and is_out_of_memory(error):
                raise


def _key(micro_batch: MicroBatch, rows: BatchRows) -> Any:
    names = [name for name, _ in nested.leaves(rows.batch)]
    return *names, micro_batch.constant is None


def _differences(rows: BatchRows) -> frozenset[str]:
    return frozenset({"rows", *rows.traits, *rows.padded_sides})
