"""Loops written by hand. A pass runs from a batch's arrival to the end of its `backward`.

Where no loader hands over one batch for each pass, it starts at the model's call instead.
"""

from __future__ import annotations

import collections
import threading
from typing import Any

import torch

from oomcast.agent import patching
from oomcast.agent.forecast.record.controller import Ending
from oomcast.agent.forecast.record.no_grad_calls import Calls
from oomcast.agent.forecast.record.outputs import Outputs
from oomcast.agent.forecast.record.prefetch import Held
from oomcast.agent.forecast.record.scheduler import Pilot
from oomcast.agent.forecast.record.spans import Piece
from oomcast.agent.forecast.record.tensors import describe_on_card, tensors_of
from oomcast.agent.observe.batches import Fetched
from oomcast.agent.observe.steps import Listener


class Loop(Listener):
    def __init__(self, pilot: Pilot, calls: Calls, ending: Ending) -> None:
        self._pilot, self._calls, self._ending = pilot, calls, ending
        self._session = pilot.session
        self._thread = threading.get_ident()
        self._inside = False  # a model's call, or a backward pass
        self._piece: Piece | None = None
        self._in_pass = 0  # calls of models so far
        self._imitated = False
        self._outputs: dict[Any, Outputs] = collections.defaultdict(Outputs)
        self._arrivals: list[Fetched] = []  # since the last pass, while training
        self._paired = False  # the last pass had exactly one batch
        self._replaced: Any = None

    def install(self) -> None:
        tracker = self._session.tracker
        tracker.listeners.insert(0, self)
        tracker.loaders.exchange = self._arrived
        patching.wrap(torch.nn.Module, "__call__")(self._call)
        patching.wrap(torch.autograd, "backward")(self._backward)

    def phase_changed(self, phase: str) -> None:
        if phase in ("evaluation", "checkpoint"):
            self._arrivals.clear()
            if not self._inside:
                self._give_up()

    def _give_up(self) -> None:
        """No backward pass came."""
        piece, self._piece = self._piece, None
        if piece is not None and piece is self._session.piece:
            self._pilot.slot = max(self._pilot.slot - 1, 0)
            if self._imitated:
                self._session.end()
            else:
                self._session.abandon()

    def _arrived(self, batch: Any, fetched: Fetched) -> Any:
        session = self._session
        if session.tracker.in_trainer or self._inside:
            return batch
        self._ending.check()
        if self._piece is not None:
            self._paired = False
            self._give_up()
        if not torch.is_grad_enabled() or session.piece:
            return batch
        if session.activity in ("setup", "evaluation"):
            self._arrivals.clear()
        self._arrivals[:] = [*self._arrivals[-1:], fetched]
        if not (self._paired and len(self._arrivals) == 1 and _has_tensors(fetched)):
            return batch
        piece, self._replaced = self._open(fetched, None), None
        chosen = self._pilot.substitute(piece, fetched, batch)
        self._replaced = None if chosen is batch else batch  # lives as long as it would have
        return chosen

    def _open(self, own: Fetched, variant: Any) -> Piece:
        self._pilot.sharded = self._session.world > 1
        self._piece, self._in_pass = self._pilot.begin(own, variant=variant), 0
        self._imitated = False
        return self._piece

    def _call(self, original: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
        if self._inside or threading.get_ident() != self._thread:
            return original(module, *args, **kwargs)
        self._ending.check()
        self._inside = True
        try:
            return self._outermost(original, module, args, kwargs)
        finally:
            self._inside = False

    def _outermost(self, original: Any, module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        session = self._session
        if self._calls.decoding:
            return self._calls.decoding.forward(original, module, args, kwargs)
        foreign = session.piece is not None and session.piece is not self._piece
        if foreign or next(module.parameters(), None) is None:
            return original(module, *args, **kwargs)
        if type(module).__module__.startswith("deepspeed"):  # its engine counts on every pass
            self._pilot.can_imitate = False
        if self._piece and not (self._in_pass or torch.is_grad_enabled()):
            self._doubt_pass(module)
        if self._piece is None and not torch.is_grad_enabled():
            name = ("forward", id(module), module.training)
            return self._calls.call(name, original, module, args, kwargs)
        if session.tracker.in_trainer:
            return original(module, *args, **kwargs)
        piece = self._piece or self._open_at_call(module, {**dict(enumerate(args)), **kwargs})
        self._in_pass += 1
        outputs, arguments = self._outputs[id(module), self._in_pass], tensors_of((args, kwargs))
        if piece.ran is None and (imitate := outputs.imitation(arguments)):
            self._imitated = True
            return imitate(piece)
        result = original(module, *args, **kwargs)
        outputs.learn(arguments, result, piece)
        return result

    def _doubt_pass(self, module: Any) -> None:
        """With no gradient and in eval mode, it is either a frozen teacher or an evaluation."""
        if not module.training and any(weight.requires_grad for weight in module.parameters()):
            self._paired = False
            self._give_up()

    def _open_at_call(self, module: Any, inputs: dict[Any, Any]) -> Piece:
        first = self._pilot.passes == 0 and len(self._arrivals) == 1
        if first and _has_tensors(self._arrivals[0]):
            return self._open(self._arrivals[0], None)
        with self._session.aside():
            own = describe_on_card(inputs)
        if len(self._arrivals) == 1:
            own.rows = self._arrivals[0].rows
        return self._open(own, (id(module), module.training))

    def _backward(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        piece = self._piece
        if self._inside or self._session.tracker.in_trainer:
            return original(*args, **kwargs)
        if piece is None or kwargs.get("retain_graph") or (len(args) > 2 and args[2]):
            self._pilot.can_imitate = False  # one graph serves several passes
        self._inside = True
        try:
            if piece is not None and piece.ran is None:
                self._session.tracker.backward_passes += 1
                self._pilot.lend_gradients()
            else:
                original(*args, **kwargs)
        finally:
            self._inside = False
        self._paired, self._piece = len(self._arrivals) == 1, None
        self._arrivals.clear()
        if piece is not None:
            self._session.end()
        return None


def _has_tensors(fetched: Fetched) -> bool:
    fields = fetched.signature.fields
    collated = any(len(field.shape) > 1 for field in fields)
    return isinstance(fetched, Held) and collated and all(f.dtype != "text" for f in fields)
