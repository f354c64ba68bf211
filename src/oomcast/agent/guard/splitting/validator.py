"""Decides whether a job's batches may be split, how parts are weighted, and what is trimmed.

There are two ways to find out. `known_losses` recognises the libraries' own cross-entropy from one
forward pass. Any other loss, and any further trimming, is checked by `comparison`: a few rows run
whole and in parts, and must give the same gradients.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Hashable, Iterator

import torch

from oomcast.agent.guard import nested
from oomcast.agent.guard.context import GuardContext
from oomcast.agent.guard.micro_batch import MicroBatch, on_update, refuse_update
from oomcast.agent.guard.session import summarise
from oomcast.agent.guard.splitting import comparison, known_losses
from oomcast.agent.guard.splitting.comparison import GradientSketch
from oomcast.agent.guard.splitting.known_losses import KnownLoss
from oomcast.agent.guard.splitting.rows import BatchRows, Side
from oomcast.agent.guard.state import (
    UnsuitableError,
    discard_gradients,
    is_out_of_memory,
    without_noise,
)
from oomcast.common import debug
from oomcast.common.messages.text import text

_MAX_INCONCLUSIVE_CHECKS = 3  # A check shows nothing if it overflows or runs out of memory.


@dataclasses.dataclass
class SplitPolicy:
    """How batches of one kind may be split. The default says that they may not."""

    # What the loss averages over, as in `KnownLoss`. None: the loss needs the whole batch.
    weighting: str | None = None
    paired: bool = False  # Row i stays with row i + half, as a chosen and a rejected answer do.
    trim: frozenset[Side] = frozenset()  # the sides on which a part may lose its padding
    known: bool = False  # The loss was recognised, so its weighting needed no check.
    # The ways in which the checked rows differed. A batch whose rows differ in another way is
    # checked again. None: the policy holds for every batch.
    seen: frozenset[str] | None = None


class NeedsCleanStartError(Exception):
    """Asks for the step to start again, because a check would overwrite its gradients."""


class SplitValidator:
    """Finds the `SplitPolicy` for each kind of batch that a job has, and remembers it."""

    def __init__(self, context: GuardContext) -> None:
        self._context = context
        self._policies: dict[Hashable, SplitPolicy] = {}
        self._inconclusive_steps: list[int] = []
        # A sound loss may fail on the probe's single row. That matters only if no check follows.
        self._probe_failure: str | None = None

    def remembers(self, micro_batch: MicroBatch, rows: BatchRows) -> bool:
        return _batch_kind(micro_batch, rows) in self._policies

    def recognised(
        self, micro_batch: MicroBatch, rows: BatchRows, afresh: bool = False
    ) -> SplitPolicy:
        """The policy that is known without a check. It costs at most one small forward pass."""
        policy = self._remembered(micro_batch, rows, afresh)
        self._report(self._probe_failure)
        return policy

    def _remembered(
        self, micro_batch: MicroBatch, rows: BatchRows, afresh: bool = False
    ) -> SplitPolicy:
        kind = _batch_kind(micro_batch, rows)
        if afresh or kind not in self._policies:
            self._policies[kind] = self._recognise(micro_batch, rows)
        return self._policies[kind]

    def policy(self, micro_batch: MicroBatch, rows: BatchRows, clean: bool) -> SplitPolicy:
        """The policy for this batch, after a check if no earlier one covers it.

        `clean` says that the step has no gradients yet, which a check requires.
        """
        context = self._context
        policy = self._remembered(micro_batch, rows)
        wanted = rows.padded_sides - policy.trim if policy.known else _differences(rows)
        if policy.seen is None or wanted <= policy.seen:
            return policy
        if context.session.fake:
            context.log.assume(text("guard.assumed_untrimmed" if policy.known else "guard.assumed"))
            if policy.known or not clean:
                return policy
            # A dry run has no values to compare, but it runs the passes. What they leave behind,
            # such as cuBLAS's workspace, decides where the allocator puts all that follows.
        if self._may_check():
            if not clean:
                raise NeedsCleanStartError
            if found := self._check(micro_batch, rows, policy):
                found.seen = None if found.weighting is None else policy.seen | wanted
                self._policies[_batch_kind(micro_batch, rows)] = found
                return found
            self._inconclusive_steps.append(context.log.step)
        return policy if policy.known else SplitPolicy()

    def _may_check(self) -> bool:
        return (
            len(self._inconclusive_steps) < _MAX_INCONCLUSIVE_CHECKS
            and self._context.log.step not in self._inconclusive_steps
            and not self._context.ranks.loss_uses_collectives
        )

    def _recognise(self, micro_batch: MicroBatch, rows: BatchRows) -> SplitPolicy:
        model = self._context.model
        if self._context.statistics or known_losses.has_router_loss(model):
            return SplitPolicy()
        found = self._probe(micro_batch, rows) if known_losses.rows_are_independent(model) else None
        if found is None:
            return SplitPolicy(seen=frozenset())
        if known_losses.depends_on_width(model):
            return SplitPolicy(found.weighting, known=True)
        trim: frozenset[Side] = frozenset({"right"}) if found.causal else frozenset()
        return SplitPolicy(found.weighting, trim=trim, known=True, seen=frozenset())

    def _probe(self, micro_batch: MicroBatch, rows: BatchRows) -> KnownLoss | None:
        """Try to recognise the loss. The probe is ours, so its failure must not stop the job."""
        context = self._context
        with self._rehearsing(micro_batch, rows):
            try:
                return known_losses.recognise(
                    context.model, rows, micro_batch.label_count, micro_batch.forward
                )
            except Exception as error:
                if context.ranks.lockstep and is_out_of_memory(error):
                    raise  # The other ranks are waiting in this pass's collectives.
                debug.caught("recognising the loss", error)
                self._probe_failure = _unexpected(error)
                return None

    def _check(
        self, micro_batch: MicroBatch, rows: BatchRows, earlier: SplitPolicy
    ) -> SplitPolicy | None:
        """Compare whole and split passes, by single rows and then by pairs. None: inconclusive."""
        may_be_pairs = not earlier.known and rows.count % 2 == 0 and rows.count >= 4
        failure = None
        for paired in [False, True] if may_be_pairs else [False]:
            with self._rehearsing(micro_batch, rows), without_noise(self._context.model):
                try:
                    found = self._compare(micro_batch, rows, paired, earlier)
                except Exception as error:
                    debug.caught(f"comparing whole and split batches ({paired=})", error)
                    if is_out_of_memory(error):
                        return None
                    failure = _unexpected(error)
                    continue
                finally:
                    discard_gradients(self._context.model)
            if found is None or found.weighting:
                return found
            failure = None  # A loss on pairs may fail on single rows, and it has now run.
        self._report(failure)
        return earlier if earlier.known else SplitPolicy()

    def _report(self, failure: str | None) -> None:
        """Tell the user of an error, which would otherwise read as "this loss cannot be split"."""
        if failure is not None:
            self._context.log.once("refused", text("guard.check_failed", error=failure))

    def _compare(
        self, micro_batch: MicroBatch, rows: BatchRows, paired: bool, earlier: SplitPolicy
    ) -> SplitPolicy | None:
        """Find the weighting, and then the trimming, under which a sample's parts add up."""
        sample = comparison.sample(rows, paired, self._context.config)
        precision = comparison.ToleranceMode()
        measure = functools.partial(self._measure, micro_batch, precision)
        whole = measure(sample.take(range(sample.count)))
        if not whole.is_conclusive:
            return None
        weighting = earlier.weighting
        if not earlier.known:
            errors = comparison.weighting_errors(sample, paired, whole, measure)
            weighting = min(errors, key=lambda name: errors[name])
            if self._context.session.fake or errors[weighting] > precision.tolerance:
                return SplitPolicy()
        trim = set(earlier.trim if earlier.known else earlier.trim - sample.padded_sides)
        if not known_losses.depends_on_width(self._context.model):
            for side in sorted(sample.padded_sides - trim):
                errors = comparison.weighting_errors(sample, paired, whole, measure, {side})
                if errors[str(weighting)] <= precision.tolerance:
                    trim.add(side)
        return SplitPolicy(weighting, paired, frozenset(trim), earlier.known)

    def _measure(
        self, micro_batch: MicroBatch, precision: comparison.ToleranceMode, batch: object
    ) -> GradientSketch:
        """Run forward and backward on `batch`, and keep only a sketch of the gradients."""
        with precision:
            loss = micro_batch.run(batch, 1.0, False)
        fake = self._context.session.fake
        sketch = GradientSketch.of(
            1.0 if fake else float(loss),
            [parameter.grad for parameter in self._context.parameters()],
        )
        discard_gradients(self._context.model)
        return GradientSketch(1.0, [torch.ones(())]) if fake else sketch

    @contextlib.contextmanager
    def _rehearsing(self, micro_batch: MicroBatch, rows: BatchRows) -> Iterator[None]:
        """Run trial passes with little memory, and put back the state that they change."""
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


def _unexpected(error: Exception) -> str | None:
    """The error in words, unless it is one that a trial pass may raise when all is well."""
    expected = isinstance(error, UnsuitableError) or is_out_of_memory(error)
    return None if expected else summarise(error)


def _batch_kind(micro_batch: MicroBatch, rows: BatchRows) -> Hashable:
    """Return the key under which batches share a policy.

    It is their fields' names, and whether they come with a label count.
    """
    names = [name for name, _ in nested.leaves(rows.batch)]
    return *names, micro_batch.label_count is None


def _differences(rows: BatchRows) -> frozenset[str]:
    """Every way in which a batch's rows differ from each other."""
    return frozenset({"rows", *rows.traits, *rows.padded_sides})
