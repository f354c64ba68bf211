"""What the other ranks mean for a step: when it can be redone, and how all of them stop."""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from oomcast.agent.guard import torch_private
from oomcast.agent.guard.peer_channel import peers
from oomcast.agent.guard.state import UnsuitableError, setting


class Vote(enum.IntEnum):
    """The highest one wins."""

    DONE = 0
    RESET = 1  # done, though a rank's reducer was reset on the way, so all must be
    REDO = 2
    STOP = 3  # every rank knows, and can save a checkpoint
    ABORT = 4  # the others cannot be reached in good order


class SingleProcess:
    """One process."""

    redoes = True  # a failed pass leaves nothing behind but gradients
    lockstep = False  # every pass is a collective one
    whole_weights = True
    splits = True
    reduces_lazy_outputs = True
    loss_uses_collectives = False  # the loss has been seen to issue collectives of its own

    def begin_step(self) -> None:
        pass

    def agree(self, values: Sequence[int]) -> list[int]:
        return list(values)

    def silence(self) -> contextlib.AbstractContextManager[Any]:
        """For passes that the other ranks know nothing of."""
        return contextlib.nullcontext()

    def during_pass(self, reduce: bool) -> contextlib.AbstractContextManager[Any]:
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


class DistributedEval(SingleProcess):
    """One of several ranks in evaluation, where a pass is its own affair unless the job talks."""

    def __init__(self, ddp: Any) -> None:
        self.loss_uses_collectives = ddp is not None and ddp.broadcast_buffers

    def silence(self) -> contextlib.AbstractContextManager[Any]:
        return _refusing(self)

    @contextlib.contextmanager
    def during_pass(self, reduce: bool) -> Iterator[None]:
        before = torch_private.collectives_issued(None)
        try:
            yield
        finally:
            self.loss_uses_collectives |= torch_private.collectives_issued(None) != before


def _refusing(ranks: SingleProcess) -> contextlib.AbstractContextManager[Any]:
    def caught() -> Exception:
        ranks.loss_uses_collectives = True
        return UnsuitableError("split")

    return torch_private.refusing_collectives(caught)


class Distributed(SingleProcess):
    def __init__(self, fake: bool) -> None:
        self._peers = peers() if not fake and dist.get_world_size() > 1 else None

    def agree(self, values: Sequence[int]) -> list[int]:
        return self._peers.maximum(values) if self._peers else list(values)

    def abort(self) -> None:
        if self._peers:
            self._peers.sound_alarm()


class Sharded(Distributed):
    """FSDP and ZeRO. Gradients are reduced and freed during backward, so nothing can be redone."""

    redoes = False
    lockstep = True

    def __init__(self, fake: bool, whole_weights: bool, splits: bool = True) -> None:
        super().__init__(fake)
        self.whole_weights, self.splits = whole_weights, splits


class Replicated(Distributed):
    """DDP. A step's only collectives are one for each bucket, in its last backward pass.

    A rank that fails before issuing any redoes the step by itself, while the others wait. One that
    fails later issues the rest with zeros, and then every rank redoes it.
    """

    def __init__(self, ddp: Any, fake: bool) -> None:
        super().__init__(fake)
        self._ddp, self._reducer = ddp, torch_private.Reducer(ddp)
        # Looking for unused parameters copies every output, and so would make lazy logits.
        self.reduces_lazy_outputs = not ddp.find_unused_parameters
        self._mark = 0  # the count of collectives when it was last read
        self._issued = 0  # by this attempt's passes
        self._armed = self._was_reset = self._in_backward = False
        self._quiet = False  # a whole forward pass has been seen to issue none
        self._uses_collectives_between = (
            False  # the loop issues its own between a step's micro-batches
        )

    def _since(self) -> int:
        """The collectives issued since this was last asked."""
        now = torch_private.collectives_issued(self._peers.group) if self._peers else 0
        count, self._mark = now - self._mark, now
        return count

    def begin_step(self) -> None:
        self._reducer.exchange_before_forward()
        self._since()
        self._issued = 0

    @contextlib.contextmanager
    def silence(self) -> Iterator[None]:
        with self.during_pass(False), _refusing(self):
            yield

    @contextlib.contextmanager
    def during_pass(self, reduce: bool) -> Iterator[None]:
        ddp, self._in_backward = self._ddp, False
        self._armed |= reduce
        self._uses_collectives_between |= self._since() > 0
        try:
            with (
                setting(ddp, "require_backward_grad_sync", reduce),
                setting(ddp, "find_unused_parameters", reduce and ddp.find_unused_parameters),
                setting(ddp, "will_sync_module_buffers", lambda: False),
            ):
                yield
        finally:
            self._count(reductions=reduce and self._in_backward)

    def _count(self, reductions: bool) -> None:
        count = self._since()
        self._issued += count
        self.loss_uses_collectives |= count > 0 and not reductions

    def backward_begins(self) -> None:
        self._count(reductions=False)
        self._in_backward = self._quiet = True

    def reduce(self, parameters: list[Any]) -> None:
        """Reduces the gradients that passes without synchronisation have left."""
        self._armed = True
        if self._ddp.find_unused_parameters:
            parameters = [p for p in parameters if p.grad is not None] or parameters
        try:
            with torch.enable_grad():
                root = _Touch.apply(*parameters)
            self._reducer.expect(root)
            root.backward()
        finally:
            self._count(reductions=True)

    def succeeded(self, last: bool) -> Vote:
        return self._vote(Vote.RESET if self._was_reset else Vote.DONE) if last else Vote.DONE

    def failed(self, hopeless: bool) -> Vote:
        if not self._issued and not hopeless:
            if self._armed:
                self._reducer.reset()
                self._armed, self._was_reset = False, True
            return Vote.REDO
        if self._peers:
            in_step = (
                self._quiet
                and not self.loss_uses_collectives
                and (self._issued or not self._uses_collectives_between)
            )
            if not in_step or not self._reducer.predictable:
                return Vote.ABORT
            self._reducer.complete(self._issued)
        return self._vote(Vote.STOP if hopeless else Vote.REDO)

    def _vote(self, mine: Vote) -> Vote:
        outcome = Vote(self.agree([mine])[0])
        if outcome != Vote.DONE:
            self._reducer.reset()
        self._armed = self._was_reset = False
        self._since()
        self._issued = 0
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


def ranks_of(model: Any, fake: bool, training: bool = True) -> SingleProcess:
    """`model` is the outermost wrapper."""
    modules = list(model.modules())
    kinds = {kind.__name__ for module in modules for kind in type(module).__mro__}
    partitioned = any(hasattr(parameter, "ds_id") for parameter in model.parameters())
    if "DeepSpeedEngine" in kinds or partitioned:
        return Sharded(fake or not training, whole_weights=not partitioned)
    if kinds & {"FullyShardedDataParallel", "FSDPModule"}:
        # With its weights on the host, FSDP 1 replaces a reduced gradient and does not add to it.
        offloads = (getattr(vars(m).get("cpu_offload"), "offload_params", False) for m in modules)
        return Sharded(fake or not training, whole_weights=False, splits=not any(offloads))
    ddp = next((m for m in modules if isinstance(m, DistributedDataParallel)), None)
    if not training:
        return (
            DistributedEval(ddp)
            if dist.is_available() and dist.is_initialized()
            else SingleProcess()
        )
    if ddp is not None and ddp.static_graph:  # which must be the same graph in every pass
        return Sharded(fake, whole_weights=False, splits=False)
    return SingleProcess() if ddp is None else Replicated(ddp, fake)
