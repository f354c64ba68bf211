"""Decides, for each forward and backward pass, what runs in it: its own batch, another or none."""

from __future__ import annotations

import time
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from oomcast.agent import pytree
from oomcast.agent.forecast.model.batch_selection import BatchSelector
from oomcast.agent.forecast.model.template_store import Role
from oomcast.agent.forecast.record.leaks import LeakDetector
from oomcast.agent.forecast.record.prefetch import PrefetchedBatch, Prefetcher
from oomcast.agent.forecast.record.spans import Span, SpanRecorder
from oomcast.agent.observe.batches import BatchInfo
from oomcast.agent.observe.steps import Listener
from oomcast.agent.virtual_gpu import torch_private

WARM_STEPS = 3  # the optimizer's state appears in the first, and DDP's buckets move in the second
WARM_SLOTS = 3  # micro-batches in each of those steps
SHORT_RUN = 12  # passes: up to here, executing them all is as quick as learning
LEAKY_STEPS = 16  # in which something that grows has its chance to stop growing
FIRST_READ = 16  # batches; each read is longer, since a loop may stop at any step


class PassRole(NamedTuple):
    """A role. Passes of one role differ only by their batches."""

    run: int
    first: bool  # of its step, so it makes the gradients
    last: bool  # of its step, where that brings work of its own
    variant: Any


class MicroBatchScheduler(Listener):
    def __init__(self, recorder: SpanRecorder) -> None:
        self.recorder, self.leaks = recorder, LeakDetector(recorder)
        self.selector: BatchSelector[PrefetchedBatch] = BatchSelector(recorder.store)
        self.can_skip = True
        self.accumulation = 0  # not known yet
        self.total_passes: int | None = None
        self.sharded = False  # a step's first and last pass differ, and must not run alone
        self.run = self.step = self.slot = self.passes = 0
        self.ran_in_step = False
        self.recent: dict[
            int, PrefetchedBatch
        ] = {}  # by index in the script, until they have been replayed
        self.current: PrefetchedBatch | None = None
        self.on_prefetcher: Callable[[Prefetcher], None] = lambda prefetcher: None
        self._trained: list[weakref.ref[Any]] = []
        self._reviewed: tuple[int, bool] = (0, True)
        self._unsettled = 0
        self._last: Span | None = None
        recorder.after_step.append(self._next_step)

    @property
    def irregular(self) -> bool:
        """The same batch has taken other memory each time, so nothing can be replayed."""
        return self._unsettled > 1 and not self.recorder.screening

    @property
    def warming(self) -> bool:
        """Whether this step's update is executed."""
        steps = LEAKY_STEPS if self.leaks.suspects else WARM_STEPS + 2 * self._unsettled
        return self.step < steps or self._executes_all

    @property
    def _executes_all(self) -> bool:
        short = (self.total_passes or self.passes) <= SHORT_RUN
        # The guard answers a leak by what is really free, which skipped steps would not change.
        leaking = self.recorder.request.guard and bool(self.leaks.suspects)
        return short or leaking or self.irregular or not self.recorder.may_skip

    def restart(self) -> None:
        """Another training begins, perhaps of another model."""
        self.run += 1
        self.step = self.slot = self.passes = 0
        self.selector.reset()

    def optimizer_began(self, optimizer: Any) -> None:
        if self.step == 0 or self.slot == 0:
            parameters = [p for group in optimizer.param_groups for p in group["params"]]
            known = {id(reference()) for reference in self._trained}
            fresh = (p for p in parameters if p.grad is not None and id(p) not in known)
            self._trained += map(weakref.ref, fresh)

    def begin(self, own: BatchInfo, last: bool | None = None, variant: Any = None) -> Span:
        """Open the pass that would train on `own`."""
        if self._last is None:  # what came before training does not use up its time
            self.recorder.began = time.monotonic()
        role = self._role(self.slot, last, variant)
        table, peers = self.recorder.schedule.batches, getattr(own, "peers", [])
        indices = [table.add(b.signature, b.counts, b.longest_first()) for b in (own, *peers)]
        if isinstance(own, PrefetchedBatch) and self.recorder.may_skip and not self.irregular:
            self.recent.update(zip(indices, (own, *peers), strict=True))
            self._look_ahead(own, role)
        self.passes += 1
        warm = self._executes_all or (self.warming and self.slot < WARM_SLOTS)
        warm |= self.warming and self.sharded and role.last
        ran = own if warm else self._choose(role, own)
        if ran is not None and self.slot and not self.ran_in_step:
            self.lend_gradients()
        span = Span(role, ran, indices[0], len(indices), kept=warm, sample=self._settled(role))
        self.ran_in_step |= ran is not None
        self.slot, self._last = self.slot + 1, span
        self.recorder.begin(span)
        return span

    def substitute(self, span: Span, own: BatchInfo, batch: Any) -> Any:
        """The batch that the span executes, where the job's own one lies."""
        if span.ran is own or not isinstance(span.ran, PrefetchedBatch):
            return batch
        device = next((t.device for t in pytree.tensors(batch) if t.is_cuda), "cpu")
        with self.recorder.aside():
            return pytree.map_tensors(span.ran.batch, lambda tensor: tensor.to(device))

    def lend_gradients(self) -> None:
        """For code that expects to find them. A weight has the right shape, and costs nothing."""
        with torch_private.without_function_mode(), torch_private.without_dispatch_mode():
            for reference in self._trained:
                if (weight := reference()) is not None and weight.grad is None:
                    weight.grad = weight.data

    def _role(self, slot: int, last: bool | None = None, variant: Any = None) -> PassRole:
        last = slot + 1 == self.accumulation if last is None else last
        # A loop written by hand may do anything in its last pass, such as clear the gradients.
        differs = self.sharded or (slot > 0 and not self.recorder.tracker.in_trainer)
        return PassRole(self.run, slot == 0, last and differs, variant)

    def _settled(self, role: PassRole) -> bool:
        if role.first or role.last:
            return self.step > self.sharded
        return self.passes > 1 + self.sharded

    def _choose(self, role: PassRole, own: BatchInfo) -> BatchInfo | None:
        known = self.recorder.store.knows(role)
        if self.sharded and self.slot and not self.ran_in_step and known:
            return None
        probe = self.selector.choose(role) if isinstance(own, PrefetchedBatch) else None
        if probe is not None:
            return probe
        needed = not known or not self.selector.knows(role, own) or not self.can_skip
        if self.sharded:
            needed |= (role.last and self.ran_in_step) or (role.first and bool(self.selector))
        return own if needed or (role.first and self.leaks.starved()) else None

    def _look_ahead(self, own: PrefetchedBatch, role: Role) -> None:
        assert own.prefetcher is not None
        if self.current is None or self.current.prefetcher is not own.prefetcher:
            self.on_prefetcher(own.prefetcher)
        self.current, self.selector.thorough = own, self.recorder.thorough
        state = (self.recorder.samples_recorded, self.selector.thorough)
        left = FIRST_READ + 4 * self.passes
        if self.total_passes is not None:
            left = self.total_passes - self.passes - 1
        news = not self._executes_all and own.prefetcher.read(left)
        if state != self._reviewed:
            self.selector.review()
        if not self._executes_all and (news or state != self._reviewed):
            for prefetched in self.coming():
                slot = self.slot + prefetched.number - own.number
                self._consider(self._role(slot % (self.accumulation or slot + 1)), prefetched)
        self._reviewed = state
        self._consider(role, own)

    def coming(self) -> list[PrefetchedBatch]:
        if self.current is None or self.current.prefetcher is None:
            return []
        left = None if self.total_passes is None else max(self.total_passes - self.passes - 1, 0)
        return self.current.prefetcher.after(self.current.number)[:left]

    def _consider(self, role: Role, prefetched: PrefetchedBatch) -> None:
        for batch in (prefetched, *prefetched.peers):
            self.selector.consider(role, batch)

    def _next_step(self) -> None:
        if self.ran_in_step or self.leaks.suspects:
            self.leaks.look()
        if not self.accumulation and self._last and self._last.ran and self._last.sample:
            self.recorder.store.discard_samples(
                self._last.role
            )  # only now is it known to be the last
        self.accumulation = max(self.accumulation, self.slot)
        self._unsettled = max(self.recorder.disagreements.values(), default=0)
        self.step, self.slot, self.ran_in_step = self.step + 1, 0, False
