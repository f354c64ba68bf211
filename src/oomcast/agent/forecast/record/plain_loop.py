"""Loops written by hand. A pass runs from a batch's arrival to the end of its `backward`.

Where no loader hands over one batch for each pass, it starts at the model's call instead.
"""

from __future__ import annotations

import collections
import threading
from typing import Any

import torch

from oomcast.agent import patching, pytree
from oomcast.agent.forecast.record.controller import ReplayController
from oomcast.agent.forecast.record.gpu_batches import describe_on_gpu
from oomcast.agent.forecast.record.no_grad_calls import NoGradCalls
from oomcast.agent.forecast.record.outputs import OutputStubs
from oomcast.agent.forecast.record.prefetch import PrefetchedBatch
from oomcast.agent.forecast.record.scheduler import MicroBatchScheduler
from oomcast.agent.forecast.record.spans import Span
from oomcast.agent.observe.batches import BatchInfo
from oomcast.agent.observe.steps import Listener


class PlainLoop(Listener):
    def __init__(
        self, scheduler: MicroBatchScheduler, calls: NoGradCalls, controller: ReplayController
    ) -> None:
        self._scheduler, self._calls, self._controller = scheduler, calls, controller
        self._recorder = scheduler.recorder
        self._thread = threading.get_ident()
        self._inside = False  # a model's call, or a backward pass
        self._span: Span | None = None
        self._in_pass = 0  # calls of models so far
        self._skipped = False
        self._outputs: dict[Any, OutputStubs] = collections.defaultdict(OutputStubs)
        self._arrivals: list[BatchInfo] = []  # since the last pass, while training
        self._paired = False  # the last pass had exactly one batch
        self._replaced: Any = None

    def install(self) -> None:
        tracker = self._recorder.tracker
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
        span, self._span = self._span, None
        if span is not None and span is self._recorder.span:
            self._scheduler.slot = max(self._scheduler.slot - 1, 0)
            if self._skipped:
                self._recorder.end()
            else:
                self._recorder.abandon()

    def _arrived(self, batch: Any, fetched: BatchInfo) -> Any:
        recorder = self._recorder
        if recorder.tracker.in_trainer or self._inside:
            return batch
        self._controller.check()
        if self._span is not None:
            self._paired = False
            self._give_up()
        if not torch.is_grad_enabled() or recorder.span:
            return batch
        if recorder.activity in ("setup", "evaluation"):
            self._arrivals.clear()
        self._arrivals[:] = [*self._arrivals[-1:], fetched]
        if not (self._paired and len(self._arrivals) == 1 and _has_tensors(fetched)):
            return batch
        span, self._replaced = self._open(fetched, None), None
        chosen = self._scheduler.substitute(span, fetched, batch)
        self._replaced = None if chosen is batch else batch  # lives as long as it would have
        return chosen

    def _open(self, own: BatchInfo, variant: Any) -> Span:
        self._scheduler.sharded = self._recorder.world > 1
        self._span, self._in_pass = self._scheduler.begin(own, variant=variant), 0
        self._skipped = False
        return self._span

    def _call(self, original: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
        if self._inside or threading.get_ident() != self._thread:
            return original(module, *args, **kwargs)
        self._controller.check()
        self._inside = True
        try:
            return self._outermost(original, module, args, kwargs)
        finally:
            self._inside = False

    def _outermost(self, original: Any, module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        recorder = self._recorder
        if self._calls.decoding:
            return self._calls.decoding.forward(original, module, args, kwargs)
        foreign = recorder.span is not None and recorder.span is not self._span
        if foreign or next(module.parameters(), None) is None:
            return original(module, *args, **kwargs)
        if type(module).__module__.startswith("deepspeed"):  # its engine counts on every pass
            self._scheduler.can_skip = False
        if self._span and not (self._in_pass or torch.is_grad_enabled()):
            self._doubt_pass(module)
        if self._span is None and not torch.is_grad_enabled():
            name = ("forward", id(module), module.training)
            return self._calls.call(name, original, module, args, kwargs)
        if recorder.tracker.in_trainer:
            return original(module, *args, **kwargs)
        span = self._span or self._open_at_call(module, {**dict(enumerate(args)), **kwargs})
        self._in_pass += 1
        outputs, arguments = (
            self._outputs[id(module), self._in_pass],
            pytree.tensors((args, kwargs)),
        )
        if span.ran is None and (stub := outputs.make_stub(arguments)):
            self._skipped = True
            return stub(span)
        result = original(module, *args, **kwargs)
        outputs.add_sample(arguments, result, span)
        return result

    def _doubt_pass(self, module: Any) -> None:
        """With no gradient and in eval mode, it is either a frozen teacher or an evaluation."""
        if not module.training and any(weight.requires_grad for weight in module.parameters()):
            self._paired = False
            self._give_up()

    def _open_at_call(self, module: Any, inputs: dict[Any, Any]) -> Span:
        first = self._scheduler.passes == 0 and len(self._arrivals) == 1
        if first and _has_tensors(self._arrivals[0]):
            return self._open(self._arrivals[0], None)
        with self._recorder.aside():
            own = describe_on_gpu(inputs)
        if len(self._arrivals) == 1:
            own.rows = self._arrivals[0].rows
        return self._open(own, (id(module), module.training))

    def _backward(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        span = self._span
        if self._inside or self._recorder.tracker.in_trainer:
            return original(*args, **kwargs)
        if span is None or kwargs.get("retain_graph") or (len(args) > 2 and args[2]):
            self._scheduler.can_skip = False  # one graph serves several passes
        self._inside = True
        try:
            if span is not None and span.ran is None:
                self._recorder.tracker.backward_passes += 1
                self._scheduler.lend_gradients()
            else:
                original(*args, **kwargs)
        finally:
            self._inside = False
        self._paired, self._span = len(self._arrivals) == 1, None
        self._arrivals.clear()
        if span is not None:
            self._recorder.end()
        return None


def _has_tensors(fetched: BatchInfo) -> bool:
    fields = fetched.signature.fields
    collated = any(len(field.shape) > 1 for field in fields)
    return (
        isinstance(fetched, PrefetchedBatch) and collated and all(f.dtype != "text" for f in fields)
    )
