"""Decides, for each forward and backward pass, what runs in it: its own batch, another or none."""

from __future__ import annotations

import time
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from oomcast.agent.forecast.model.batch_selection import Planner
from oomcast.agent.forecast.model.template_store import Role
from oomcast.agent.forecast.record.leaks import Leaks
from oomcast.agent.forecast.record.prefetch import Held, Window
from oomcast.agent.forecast.record.spans import Piece, Session
from oomcast.agent.forecast.record.tensors import rebuild, tensors_of
from oomcast.agent.observe.batches import Fetched
from oomcast.agent.observe.steps import Listener
from oomcast.agent.virtual_gpu import torch_private

WARM_STEPS = 3  # the optimizer's state appears in the first, and DDP's buckets move in the second
WARM_SLOTS = 3  # micro-batches in each of those steps
SHORT_RUN = 12  # passes: up to here, executing them all is as quick as learning
LEAKY_STEPS = 16  # in which something that grows has its chance to stop growing
FIRST_READ = 16  # batches; each read is longer, since a loop may stop at any step


class Pass(NamedTuple):
    """A role. Passes of one role differ only by their batches."""

    run: int
    first: bool  # of its step, so it makes the gradients
    last: bool  # of its step, where that brings work of its own
    variant: Any


class Pilot(Listener):
    def __init__(self, session: Session) -> None:
        self.session, self.leaks = session, Leaks(session)
        self.planner: Planner[Held] = Planner(session.library)
        self.can_imitate = True
        self.accumulation = 0  # not known yet
        self.total_passes: int | None = None
        self.sharded = False  # a step's first and last pass differ, and must not run alone
        self.run = self.step = self.slot = self.passes = 0
        self.ran_in_step = False
        self.recent: dict[int, Held] = {}  # by index in the script, until they have been replayed
        self.current: Held | None = None
        self.on_window: Callable[[Window], None] = lambda window: None
        self._trained: list[weakref.ref[Any]] = []
        self._reviewed: tuple[int, bool] = (0, True)
        self._unsettled = 0
        self._last: Piece | None = None
        session.after_step.append(self._next_step)

    @property
    def irregular(self) -> bool:
        """The same batch has taken other memory each time, so nothing can be replayed."""
        return self._unsettled > 1 and not self.session.screening

    @property
    def warming(self) -> bool:
        """Whether this step's update is executed."""
        steps = LEAKY_STEPS if self.leaks.suspects else WARM_STEPS + 2 * self._unsettled
        return self.step < steps or self._executes_all

    @property
    def _executes_all(self) -> bool:
        short = (self.total_passes or self.passes) <= SHORT_RUN
        # The guard answers a leak by what is really free, which imitated steps would not change.
        leaking = self.session.request.guard and bool(self.leaks.suspects)
        return short or leaking or self.irregular or not self.session.may_skip

    def restart(self) -> None:
        """Another training begins, perhaps of another model."""
        self.run += 1
        self.step = self.slot = self.passes = 0
        self.planner.forget()

    def optimizer_began(self, optimizer: Any) -> None:
        if self.step == 0 or self.slot == 0:
            parameters = [p for group in optimizer.param_groups for p in group["params"]]
            known = {id(reference()) for reference in self._trained}
            fresh = (p for p in parameters if p.grad is not None and id(p) not in known)
            self._trained += map(weakref.ref, fresh)

    def begin(self, own: Fetched, last: bool | None = None, variant: Any = None) -> Piece:
        """Open the pass that would train on `own`."""
        if self._last is None:  # what came before training does not use up its time
            self.session.began = time.monotonic()
        role = self._role(self.slot, last, variant)
        table, peers = self.session.script.batches, getattr(own, "peers", [])
        indices = [table.add(b.signature, b.counts, b.longest_first()) for b in (own, *peers)]
        if isinstance(own, Held) and self.session.may_skip and not self.irregular:
            self.recent.update(zip(indices, (own, *peers), strict=True))
            self._look_ahead(own, role)
        self.passes += 1
        warm = self._executes_all or (self.warming and self.slot < WARM_SLOTS)
        warm |= self.warming and self.sharded and role.last
        ran = own if warm else self._choose(role, own)
        if ran is not None and self.slot and not self.ran_in_step:
            self.lend_gradients()
        piece = Piece(role, ran, indices[0], len(indices), kept=warm, sample=self._settled(role))
        self.ran_in_step |= ran is not None
        self.slot, self._last = self.slot + 1, piece
        self.session.begin(piece)
        return piece

    def substitute(self, piece: Piece, own: Fetched, batch: Any) -> Any:
        """The batch that the piece executes, where the job's own one lies."""
        if piece.ran is own or not isinstance(piece.ran, Held):
            return batch
        device = next((t.device for t in tensors_of(batch) if t.is_cuda), "cpu")
        with self.session.aside():
            return rebuild(piece.ran.batch, lambda tensor: tensor.to(device))

    def lend_gradients(self) -> None:
        """For code that expects to find them. A weight has the right shape, and costs nothing."""
        with torch_private.without_function_mode(), torch_private.without_dispatch_mode():
            for reference in self._trained:
                if (weight := reference()) is not None and weight.grad is None:
                    weight.grad = weight.data

    def _role(self, slot: int, last: bool | None = None, variant: Any = None) -> Pass:
        last = slot + 1 == self.accumulation if last is None else last
        # A loop written by hand may do anything in its last pass, such as clear the gradients.
        differs = self.sharded or (slot > 0 and not self.session.tracker.in_trainer)
        return Pass(self.run, slot == 0, last and differs, variant)

    def _settled(self, role: Pass) -> bool:
        if role.first or role.last:
            return self.step > self.sharded
        return self.passes > 1 + self.sharded

    def _choose(self, role: Pass, own: Fetched) -> Fetched | None:
        known = self.session.library.knows(role)
        if self.sharded and self.slot and not self.ran_in_step and known:
            return None
        probe = self.planner.choose(role) if isinstance(own, Held) else None
        if probe is not None:
            return probe
        needed = not known or not self.planner.knows(role, own) or not self.can_imitate
        if self.sharded:
            needed |= (role.last and self.ran_in_step) or (role.first and bool(self.planner))
        return own if needed or (role.first and self.leaks.starved()) else None

    def _look_ahead(self, own: Held, role: Role) -> None:
        assert own.window is not None
        if self.current is None or self.current.window is not own.window:
            self.on_window(own.window)
        self.current, self.planner.thorough = own, self.session.thorough
        state = (self.session.lessons, self.planner.thorough)
        left = FIRST_READ + 4 * self.passes
        if self.total_passes is not None:
            left = self.total_passes - self.passes - 1
        news = not self._executes_all and own.window.read(left)
        if state != self._reviewed:
            self.planner.review()
        if not self._executes_all and (news or state != self._reviewed):
            for held in self.coming():
                slot = self.slot + held.number - own.number
                self._consider(self._role(slot % (self.accumulation or slot + 1)), held)
        self._reviewed = state
        self._consider(role, own)

    def coming(self) -> list[Held]:
        if self.current is None or self.current.window is None:
            return []
        left = None if self.total_passes is None else max(self.total_passes - self.passes - 1, 0)
        return self.current.window.after(self.current.number)[:left]

    def _consider(self, role: Role, held: Held) -> None:
        for batch in (held, *held.peers):
            self.planner.consider(role, batch)

    def _next_step(self) -> None:
        if self.ran_in_step or self.leaks.suspects:
            self.leaks.look()
        if not self.accumulation and self._last and self._last.ran and self._last.sample:
            self.session.library.unlearn(self._last.role)  # only now is it known to be the last
        self.accumulation = max(self.accumulation, self.slot)
        self._unsettled = max(self.session.disagreements.values(), default=0)
        self.step, self.slot, self.ran_in_step = self.step + 1, 0, False
