"""What the other ranks mean for a step: when it can be redone, and how all of them stop."""

from __future__ import annotations

import atexit
import contextlib
import datetime
import enum
import functools
import os
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from oomcast.guard import internals
from oomcast.guard.state import UnsuitableError, setting

_ALARM = "oomcast/stop"
_POLL_SECONDS, _GRACE_SECONDS = 1.0, 15.0
_VOTE_TIMEOUT = datetime.timedelta(hours=2)  # the job's own collectives time out long before


class Vote(enum.IntEnum):
    """The highest one wins."""

    DONE = 0
    RESET = 1  # done, though a rank's reducer was reset on the way, so all must be
    REDO = 2
    STOP = 3  # every rank knows, and can save a checkpoint
    ABORT = 4  # the others cannot be reached in good order


class Alone:
    """One process."""

    redoes = True  # a failed pass leaves nothing behind but gradients
    lockstep = False  # every pass is a collective one
    whole_weights = True
    talks = False  # the loss has been seen to issue collectives of its own

    def begin_step(self) -> None:
        pass

    def agree(self, values: Sequence[int]) -> list[int]:
        return list(values)

    def silence(self) -> contextlib.AbstractContextManager[Any]:
        """For passes that the other ranks know nothing of."""
        return contextlib.nullcontext()

    def passing(self, reduce: bool) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def backward_begins(self) -> None:
        pass

    def reduce(self, parameters: list[Any]) -> None:
        pass

    def succeeded(self, last: bool) -> Vote:
        return Vote.DONE

    def failed(self, hopeless: bool) -> Vote:
        """Called when the failed pass's memory and gradients have been released."""
        return Vote.STOP if hopeless else Vote.REDO

    def abort(self) -> None:
        pass


class Together(Alone):
    def __init__(self, hollow: bool) -> None:
        self._peers = _peers() if not hollow and dist.get_world_size() > 1 else None

    def agree(self, values: Sequence[int]) -> list[int]:
        return self._peers.maximum(values) if self._peers else list(values)

    def abort(self) -> None:
        if self._peers:
            self._peers.sound_alarm()


class Sharded(Together):
    """FSDP and ZeRO. Gradients are reduced and freed during backward, so nothing can be redone."""

    redoes = False
    lockstep = True

    def __init__(self, hollow: bool, whole_weights: bool) -> None:
        super().__init__(hollow)
        self.whole_weights = whole_weights

    def failed(self, hopeless: bool) -> Vote:
        return Vote.ABORT


class Replicated(Together):
    """DDP. A step's only collectives are one for each bucket, in its last backward pass.

    A rank that fails before issuing any redoes the step by itself, while the others wait. One that
    fails later issues the rest with zeros, and then every rank redoes it.
    """

    def __init__(self, ddp: Any, hollow: bool) -> None:
        super().__init__(hollow)
        self._ddp, self._reducer = ddp, internals.Reducer(ddp)
        self._at_start = 0
        self._armed = self._was_reset = self._silent = False

    def _issued(self) -> int:
        return internals.collectives_issued(self._peers.group) if self._peers else 0

    def begin_step(self) -> None:
        self._at_start = self._issued()
        self._reducer.exchange_before_forward()
        self._ddp.require_forward_param_sync = False
        self._at_start = self._issued()

    def silence(self) -> contextlib.AbstractContextManager[Any]:
        return internals.refusing_collectives(self._caught_talking)

    def _caught_talking(self) -> Exception:
        self.talks = True
        return UnsuitableError("split")

    @contextlib.contextmanager
    def passing(self, reduce: bool) -> Iterator[None]:
        self._armed |= reduce
        with (
            setting(self._ddp, "require_backward_grad_sync", reduce),
            setting(self._ddp, "will_sync_module_buffers", lambda: False),
        ):
            yield

    def backward_begins(self) -> None:
        self.talks |= self._issued() != self._at_start
        self._silent = not self.talks

    def reduce(self, parameters: list[Any]) -> None:
        """Reduces the gradients that passes without synchronisation have left."""
        self._armed = True
        if self._ddp.find_unused_parameters:
            parameters = [p for p in parameters if p.grad is not None] or parameters
        with torch.enable_grad():
            root = _Touch.apply(*parameters)
        self._reducer.expect(root)
        root.backward()

    def succeeded(self, last: bool) -> Vote:
        return self._vote(Vote.RESET if self._was_reset else Vote.DONE) if last else Vote.DONE

    def failed(self, hopeless: bool) -> Vote:
        issued = self._issued() - self._at_start
        if not issued and not hopeless:
            if self._armed:
                self._reducer.reset()
                self._armed, self._was_reset = False, True
            return Vote.REDO
        if self._peers:
            if not self._silent or not self._reducer.predictable:
                return Vote.ABORT
            self._reducer.complete(issued)
        return self._vote(Vote.STOP if hopeless else Vote.REDO)

    def _vote(self, mine: Vote) -> Vote:
        outcome = Vote(self.agree([mine])[0])
        if outcome != Vote.DONE:
            self._reducer.reset()
        self._armed = self._was_reset = False
        self._at_start = self._issued()
        return Vote.DONE if outcome == Vote.RESET else outcome


class _Touch(torch.autograd.Function):
    """Reaches each parameter in backward, and adds nothing to its gradient."""

    @staticmethod
    def forward(ctx: Any, *parameters: Any) -> Any:
        ctx.count = len(parameters)
        ctx.missing = {i: p for i, p in enumerate(parameters) if p.grad is None}
        return parameters[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
        zeros = {index: torch.zeros_like(p) for index, p in ctx.missing.items()}
        return tuple(zeros.get(index) for index in range(ctx.count))


class _Peers:
    """A group on the host for votes, and a thread that ends this rank when another has to stop."""

    def __init__(self) -> None:
        self.group = dist.new_group(backend="gloo", timeout=_VOTE_TIMEOUT)
        self._store = internals.shared_store()
        self._key = f"{_ALARM}/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
        self._leaving, self._alarmed = threading.Event(), False
        self._thread = threading.Thread(target=self._listen, name="oomcast-alarm", daemon=True)
        self._thread.start()
        atexit.register(self._leave)

    def maximum(self, values: Sequence[int]) -> list[int]:
        tensor = torch.tensor([int(value) for value in values], device="cpu")
        dist.all_reduce(tensor, dist.ReduceOp.MAX, self.group)
        return list(tensor.tolist())

    def sound_alarm(self) -> None:
        self._alarmed = True
        with contextlib.suppress(RuntimeError):
            self._store.add(self._key, 1)

    def _listen(self) -> None:
        with contextlib.suppress(RuntimeError):  # the store goes when its rank does
            while not self._alarmed and not self._leaving.wait(_POLL_SECONDS):
                self._alarmed |= self._store.add(self._key, 0) > 0
        # The main thread may be waiting in a collective, where no exception can reach it.
        if self._alarmed and not threading.Event().wait(_GRACE_SECONDS):
            sys.stderr.flush()
            os._exit(1)

    def _leave(self) -> None:
        self._leaving.set()
        if not self._alarmed:
            self._thread.join(_POLL_SECONDS)


@functools.cache
def _peers() -> _Peers:
    return _Peers()


def ranks_of(model: Any, hollow: bool) -> Alone:
    """`model` is the outermost wrapper."""
    kinds = {kind.__name__ for module in model.modules() for kind in type(module).__mro__}
    if "DeepSpeedEngine" in kinds:
        return Sharded(hollow, whole_weights=model.zero_optimization_stage() < 3)
    if kinds & {"FullyShardedDataParallel", "FSDPModule"}:
        return Sharded(hollow, whole_weights=False)
    ddp = torch.nn.parallel.DistributedDataParallel
    if found := next((module for module in model.modules() if isinstance(module, ddp)), None):
        return Replicated(found, hollow)
    return Alone()
