"""Decides what runs in each micro-batch of a dry run: its own batch, another one, or nothing."""

from __future__ import annotations

import time
import weakref
from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch

from oomcast.agent import pytree
from oomcast.agent.forecast.data.prefetch import PrefetchedBatch, Prefetcher
from oomcast.agent.forecast.model.batch_selection import BatchSelector
from oomcast.agent.forecast.model.template_store import Role
from oomcast.agent.forecast.record.leaks import LeakDetector
from oomcast.agent.forecast.record.spans import Span, SpanRecorder
from oomcast.agent.forecast.verify.verifier import Verifier
from oomcast.agent.observe.batches import BatchInfo
from oomcast.agent.observe.steps import Listener
from oomcast.agent.virtual_gpu import torch_private
from oomcast.common import debug

WARM_STEPS = 3  # The optimizer's state appears in the first, and DDP's buckets move in the second.
WARM_SLOTS = 3  # micro-batches that are executed in each of those steps
SHORT_RUN = 12  # micro-batches. Up to here, executing them all is as quick as fitting templates.
LEAKY_STEPS = 16  # that are executed while something grows, to give it a chance to stop growing
FIRST_READ = 16  # batches read ahead. Each read is longer, since a loop may stop at any step.


class MicroBatchRole(NamedTuple):
    """Micro-batches of one role differ only by their batches, so they share templates."""

    regime: int
    first: bool  # It is the first of its step, so it allocates the gradients.
    last: bool  # It is the last of its step, and that brings work of its own.
    variant: Hashable
    trainable: Hashable  # which weights are trained, in a job that goes back and forth
    reuses: bool = False  # It ignores its own batch, and trains on a part of the last rollout.


class _Decision(NamedTuple):
    batch: BatchInfo | None  # the batch to execute, or None to skip the micro-batch
    reason: str = ""
    is_check: bool = False


class MicroBatchScheduler(Listener):
    """Chooses which micro-batches to execute, so that a few executions predict all the others.

    The first steps always run their own batches, since they do one-time work. After that, a
    micro-batch is skipped if a template covers it. When a batch further ahead would teach the
    templates more, or is the heaviest, it is executed here in place of the job's own. And
    now and then a micro-batch is executed as a check. When the job has changed, a new regime
    begins, with first steps of its own.

    A slot is a micro-batch's position within its optimizer step.
    """

    def __init__(self, recorder: SpanRecorder) -> None:
        self.recorder, self.leaks = recorder, LeakDetector(recorder)
        self.verifier = Verifier(recorder)
        self.selector: BatchSelector[PrefetchedBatch] = BatchSelector(recorder.store)
        self.accumulation = 0  # micro-batches in a step, or 0 until that is known
        self.step = self.slot = self.micro_batches = 0  # so far in this run
        self.age = 0  # the whole steps of this regime so far
        self._passes = 0  # and its micro-batches
        self.ran_in_step = False
        # Batches by their index in the schedule, kept until they have been replayed.
        self.recent: dict[int, PrefetchedBatch] = {}
        self.current: PrefetchedBatch | None = None
        self.on_new_epoch: list[Callable[[Prefetcher], None]] = []
        # Whether the micro-batch that comes this many after the next one uses its own batch.
        self.uses_batch: Callable[[int], bool] = lambda ahead: True
        self._chooser: MicroBatchRole | None = None  # the last role that did
        self._total_micro_batches: int | None = None
        self._uses_deepspeed = False
        # With several ranks or DeepSpeed, a step's first and last micro-batch need each other.
        self._distributed = False
        self._why_not_skip: str | None = None
        self._trained: list[weakref.ref[torch.Tensor]] = []
        self._reviewed: tuple[int, bool] = (0, True)
        self._disagreements = 0  # the most times that one batch allocated in different ways
        self._last: Span | None = None
        # The batches that gave up their turn to another before a template covered them.
        self._displaced: list[tuple[int, Role, BatchInfo]] = []
        recorder.after_step.append(self._next_step)
        recorder.on_relearn.append(self._warm_up_again)

    def start_training(
        self, accumulation: int = 0, steps: int | None = None, uses_deepspeed: bool = False
    ) -> None:
        """Reset the counters for a new training run. `steps` is its length, if that is known."""
        self.step = self.slot = self.micro_batches = 0
        self._displaced.clear()  # The run has ended, so there was no turn left to give them.
        self.recorder.relearn()
        self.accumulation, self._uses_deepspeed = accumulation, uses_deepspeed
        self._total_micro_batches = None if steps is None else steps * accumulation

    def _warm_up_again(self) -> None:
        self.age, self._passes = -1 if self.slot else 0, 0  # A step that has begun does not count.
        for position, role, batch in self._displaced:
            if not self.selector.knows(role, batch):  # Its regime has ended before it was learned.
                self.verifier.unlearned.append(position)
        self._displaced.clear()
        self.selector.reset()
        self._reviewed = (-1, True)
        if not self.recorder.tracker.in_trainer:
            self.accumulation = 0

    def forbid_skipping(self, reason: str) -> None:
        """Execute every micro-batch from now on, because the job would notice a skipped one."""
        self._why_not_skip = reason

    def allow_skipping(self) -> None:
        self._why_not_skip = None

    def cancel_micro_batch(self) -> None:
        """Stop counting the span that `begin` opened, which turned out to be no micro-batch."""
        self.slot = max(self.slot - 1, 0)

    @property
    def irregular(self) -> bool:
        """Whether the same batch takes different memory each time, so that no template holds."""
        irregular = self._disagreements > 1 or self.verifier.log.irregular
        return irregular and not self.recorder.screening

    @property
    def warming(self) -> bool:
        """Whether this is one of the first steps, whose optimizer update is executed too."""
        steps = LEAKY_STEPS if self.leaks.suspects else WARM_STEPS + 2 * self._disagreements
        return self.age < steps or self._why_execute_all is not None

    @property
    def _why_execute_all(self) -> str | None:
        if not self.recorder.may_skip:
            return "every step was asked for"
        if (self._total_micro_batches or self.micro_batches) <= SHORT_RUN:
            return "the run is short, or has only begun"
        if self.irregular:
            return "the same batch takes different memory each time"
        if counter := self.verifier.counters.found:
            return f"the job counts its passes in `{counter}`"
        if self.recorder.request.revisit.every_step:
            return "an earlier launch found that the job keeps changing"
        if self.recorder.request.guard and self.leaks.suspects:
            return "the guard reacts to a leak by the free memory, which a skip would not change"
        return None

    def optimizer_began(self, optimizer: torch.optim.Optimizer) -> None:
        if self.age <= 0 or self.slot == 0:
            parameters = [p for group in optimizer.param_groups for p in group["params"]]
            known = {id(reference()) for reference in self._trained}
            fresh = (p for p in parameters if p.grad is not None and id(p) not in known)
            self._trained += map(weakref.ref, fresh)

    def begin(
        self,
        own: BatchInfo,
        last: bool | None = None,
        variant: Hashable = None,
        kept: BatchInfo | None = None,
    ) -> Span:
        """Open the span of the micro-batch that would train on `own`. It says what to execute.

        A micro-batch that reuses a rollout can only run the one that the trainer has `kept`.
        """
        if self._last is None:  # What came before training does not count against the time budget.
            self.recorder.began = time.monotonic()
        self._distributed = self._uses_deepspeed or self.recorder.world > 1
        self.verifier.micro_batch_begins(own, self.slot, self.accumulation, self.warming)
        role = self._role(self.slot, last, variant, reuses=kept is not None)
        self._chooser = self._chooser if role.reuses else role
        indices = self.add_to_schedule(own)
        if isinstance(own, PrefetchedBatch) and self.recorder.may_skip and not self.irregular:
            self.recent.update(zip(indices, (own, *own.peers), strict=True))
            self._look_ahead(own, role)
        self.micro_batches += 1
        self._passes += 1
        why_as_it_is = self._why_run_as_it_is(role)
        usable = own if kept is None or kept.signature == own.signature else kept
        decision = _Decision(usable, why_as_it_is) if why_as_it_is else self._decide(role, usable)
        ran, reason, is_check = decision
        if ran is not None:
            where = f"step {self.recorder.tracker.steps_done + 1}, micro-batch {self.slot + 1}"
            debug.log("schedule", f"{where}: executing {ran.summary()}, because {reason}")
            if self.slot and not self.ran_in_step:
                self.lend_gradients()
            self.ran_in_step = True
            if ran is not own and not self.selector.knows(role, own):
                self._displaced.append((self.recorder.position, role, own))
        span = Span("step", role, ran, indices[0], len(indices), bool(why_as_it_is), own=own)
        span.is_sample, span.in_warm_up = self._is_past_one_time_work(role), self.warming
        self.verifier.prepare(span, is_check)
        self.slot, self._last = self.slot + 1, span
        self.recorder.begin(span)
        return span

    def add_to_schedule(self, own: BatchInfo) -> list[int]:
        """Add rank 0's batch to the schedule's table, then its peers. Returns their indices."""
        table, batches = self.recorder.schedule.batches, (own, *getattr(own, "peers", []))
        return [
            table.add(b.signature, b.counts, b.longest_first(), self._row_lengths(b))
            for b in batches
        ]

    def _row_lengths(self, batch: BatchInfo) -> list[int]:
        """The lengths that a batch's padding is measured by. A rollout's are only its prompts'."""
        is_padded = len(batch.row_lengths) == batch.signature.size and not self.recorder.rollouts
        return batch.row_lengths if is_padded else []

    def demand(self, role: Role, batch: PrefetchedBatch) -> None:
        """Have a batch executed soon, in this role or in the one whose rollout this role reuses."""
        reuses = isinstance(role, MicroBatchRole) and role.reuses
        self.selector.demand(self._chooser if reuses else role, batch)

    def substitute(self, span: Span, own: BatchInfo, batch: object) -> object:
        """The batch that the span executes, moved to the device that the job's `batch` is on."""
        if span.ran is own or not isinstance(span.ran, PrefetchedBatch):
            return batch
        device = next((t.device for t in pytree.tensors(batch) if t.is_cuda), "cpu")
        with self.recorder.aside():
            return pytree.map_tensors(span.ran.batch, lambda tensor: tensor.to(device))

    def lend_gradients(self) -> None:
        """Give each trained weight a gradient, for code that expects one after a skipped backward.

        The weight itself serves: it has the right shape, and takes no more memory.
        """
        with torch_private.without_function_mode(), torch_private.without_dispatch_mode():
            for reference in self._trained:
                if (weight := reference()) is not None and weight.grad is None:
                    weight.grad = weight.data if weight.requires_grad else None

    def coming(self) -> list[PrefetchedBatch]:
        """The batches that have been read ahead, and that the run will reach."""
        if self.current is None or self.current.prefetcher is None:
            return []
        total = self._total_micro_batches
        left = None if total is None else max(total - self.micro_batches - 1, 0)
        return self.current.prefetcher.after(self.current.number)[:left]

    def _role(
        self, slot: int, last: bool | None = None, variant: Hashable = None, reuses: bool = False
    ) -> MicroBatchRole:
        last = slot + 1 == self.accumulation if last is None else last
        # A loop written by hand may do anything in its last pass, such as clear the gradients.
        differs = self._distributed or (slot > 0 and not self.recorder.tracker.in_trainer)
        regime, trainable = self.recorder.regime, self.verifier.trainable.variant
        return MicroBatchRole(regime, slot == 0, last and differs, variant, trainable, reuses)

    def _is_past_one_time_work(self, role: MicroBatchRole) -> bool:
        """Whether this micro-batch comes after the job's one-time allocations.

        Those are made in the regime's first step, and in the second too in a distributed job.
        """
        warm_up = 2 if self._distributed else 1
        if role.first or role.last:
            return self.age >= warm_up
        return self._passes > warm_up

    def _why_run_as_it_is(self, role: MicroBatchRole) -> str | None:
        """Why this micro-batch must run its own batch, and be replayed just as it ran."""
        if reason := self._why_execute_all:
            return reason
        if self.verifier.log.must_execute:
            return "an earlier launch found that the job changes here"
        warms_up = self.slot < WARM_SLOTS or (self._distributed and role.last)
        if self.warming and warms_up and not self._is_last_turn(role):
            return "something may be leaking" if self.leaks.suspects else "the run is warming up"
        if not (self._is_past_one_time_work(role) or self.recorder.store.knows(role)):
            return "it is too early to be a sample, and no template could stand in for it"
        return None

    def _is_last_turn(self, role: MicroBatchRole) -> bool:
        """Whether the run ends with this step, and some rank has a batch that no template bounds.

        That batch can only be executed in place of rank 0's own, so the warm-up must give way.
        """
        total = self._total_micro_batches
        if total is None or total - self.micro_batches >= max(self.accumulation, 1):
            return False
        is_free = self._is_past_one_time_work(role) and not self.leaks.suspects
        return self.recorder.world > 1 and is_free and bool(self.selector.unbounded(role))

    def _decide(self, role: MicroBatchRole, own: BatchInfo) -> _Decision:
        known = self.recorder.store.knows(role)
        if self._distributed and self.slot and not self.ran_in_step and known:
            return _Decision(None)  # It cannot run without its step's first micro-batch.
        if role.reuses and not self._has_executed(role, own):
            return _Decision(own, "this rollout was executed for the templates to learn from")
        if self._must_check(role, own):
            batch = own if role.reuses else self.verifier.checks.batch_for(role, own)
            return _Decision(batch, "its template is due for a check", is_check=True)
        chosen = self.selector.choose(role) if isinstance(own, PrefetchedBatch) else None
        if chosen is not None:
            return _Decision(chosen, "the templates have the most to learn from that batch")
        if not known or not self.selector.knows(role, own):
            return _Decision(own, "no template covers it")
        if self._why_not_skip:
            return _Decision(own, self._why_not_skip)
        if self._distributed and role.last and self.ran_in_step:
            return _Decision(own, "a distributed step that has begun must be finished")
        if self._distributed and role.first and self.selector:
            return _Decision(own, "a later micro-batch of this distributed step may be needed")
        if role.first and self.leaks.starved():
            return _Decision(own, "a list that grows has been cleared")
        return _Decision(None)

    def _has_executed(self, role: Role, batch: BatchInfo) -> bool:
        store = self.recorder.store
        return store.executed(role, store.point(batch.signature, batch.counts)) is not None

    def _must_check(self, role: Role, own: BatchInfo) -> bool:
        """Whether to execute a check here. Most checks wait until the templates are learned."""
        checks = self.verifier.checks
        if not checks.due(role):
            return self.selector.knows(role, own) and checks.is_stale(role, own)
        if checks.asked_for:
            return True
        store = self.recorder.store
        if checks.due(role, urgent=True):
            return store.bounds(role, store.point(own.signature, own.counts))
        return not self.selector and self.selector.knows(role, own)

    def _look_ahead(self, own: PrefetchedBatch, role: MicroBatchRole) -> None:
        """Read further batches, and show the selector those that it has not yet judged."""
        assert own.prefetcher is not None
        if self.current is None or self.current.prefetcher is not own.prefetcher:
            for callback in self.on_new_epoch:
                callback(own.prefetcher)
        self.current, self.selector.thorough = own, self.recorder.thorough
        state = (self.recorder.samples_recorded, self.selector.thorough)
        left = FIRST_READ + 4 * self.micro_batches
        if self._total_micro_batches is not None:
            left = self._total_micro_batches - self.micro_batches - 1
        selective = self._why_execute_all is None
        has_read = selective and own.prefetcher.read(left)
        if state != self._reviewed:
            self.selector.review()
        if selective and (has_read or state != self._reviewed):
            for batch in self.coming():
                slot = self.slot + batch.number - own.number
                if self.uses_batch(batch.number - own.number):
                    self._consider(self._role(slot % (self.accumulation or slot + 1)), batch)
        self._reviewed = state
        if not role.reuses:
            self._consider(role, own)

    def _consider(self, role: Role, batch: PrefetchedBatch) -> None:
        for of_one_rank in (batch, *batch.peers):
            self.selector.consider(role, of_one_rank)

    def _next_step(self) -> None:
        if self.ran_in_step or self.leaks.suspects:
            self.leaks.look()
        if not self.accumulation and self._last and self._last.ran and self._last.is_sample:
            # Only now is it known that this micro-batch was its step's last, which is another role.
            self.recorder.store.discard_last_sample(self._last.role)
        self.accumulation = max(self.accumulation, self.slot)
        self._disagreements = max(self.recorder.disagreements.values(), default=0)
        self.step, self.slot, self.ran_in_step = self.step + 1, 0, False
        self.age += 1
