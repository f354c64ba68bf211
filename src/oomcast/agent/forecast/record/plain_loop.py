"""Finds the micro-batches of a training loop that is written by hand.

A micro-batch runs from a batch's arrival to the end of its `backward`. Where no loader hands over
one batch for each backward pass, it starts at the model's call instead.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Hashable

import torch

from oomcast.agent import patching
from oomcast.agent.forecast.data.gpu_batches import describe_on_gpu
from oomcast.agent.forecast.data.prefetch import PrefetchedBatch
from oomcast.agent.forecast.record.controller import ReplayController
from oomcast.agent.forecast.record.model_calls import ModelCalls
from oomcast.agent.forecast.record.no_grad_calls import NoGradCalls, by_position_or_name
from oomcast.agent.forecast.record.scheduler import MicroBatchScheduler
from oomcast.agent.forecast.record.serials import serial_of
from oomcast.agent.forecast.record.spans import Span
from oomcast.agent.forecast.verify.outline import Outline
from oomcast.agent.observe.batches import BatchInfo
from oomcast.agent.observe.steps import Listener
from oomcast.common.terms import Phase


class PlainLoop(Listener):
    """Makes a span of each micro-batch, and skips the model and `backward` when it may."""

    def __init__(
        self, scheduler: MicroBatchScheduler, calls: NoGradCalls, controller: ReplayController
    ) -> None:
        self._scheduler, self._calls, self._controller = scheduler, calls, controller
        self._recorder = scheduler.recorder
        self._thread = threading.get_ident()
        self._inside = False  # a model's call or a backward pass is under way
        self._span: Span | None = None
        self._models = ModelCalls(self._recorder, scheduler.verifier.counters)
        self._arrivals: list[BatchInfo] = []  # batches fetched since the last micro-batch
        self._paired = False  # The last micro-batch came from exactly one fetched batch.
        self._replaced: object = None  # the job's own batch, while another runs in its place

    def install(self) -> None:
        tracker = self._recorder.tracker
        tracker.listeners.insert(0, self)
        tracker.loaders.exchange = self._arrived
        self._recorder.on_failure.append(self._failed)
        patching.wrap(torch.nn.Module, "__call__")(self._call)
        patching.wrap(torch.autograd, "backward")(self._backward)

    def phase_changed(self, phase: Phase) -> None:
        if phase in ("evaluation", "checkpoint"):
            self._arrivals.clear()
            if not self._inside:
                self._give_up()

    def _failed(self) -> None:
        self._paired = False
        self._arrivals.clear()
        self._give_up()

    def _give_up(self) -> None:
        """Close a span that has turned out to be no micro-batch, since no backward pass came."""
        span, self._span = self._span, None
        if span is not None and span is self._recorder.span:
            self._scheduler.cancel_micro_batch()
            if span.has_stubs:
                self._recorder.end()
            else:
                self._recorder.abandon()

    def _arrived(self, batch: object, info: BatchInfo) -> object:
        """Open a micro-batch's span, if one starts with this batch from a loader.

        Returns the batch that the job gets, which may be another one that the scheduler chose.
        """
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
        self._arrivals[:] = [*self._arrivals[-1:], info]
        if not (self._paired and len(self._arrivals) == 1 and _has_tensors(info)):
            return batch
        span, self._replaced = self._open(info, None), None
        chosen = self._scheduler.substitute(span, info, batch)
        # A batch that is replaced must live as long as it would have.
        self._replaced = None if chosen is batch else batch
        return chosen

    def _open(self, own: BatchInfo, variant: Hashable) -> Span:
        self._span = self._scheduler.begin(own, variant=variant)
        self._span.outline = Outline()
        return self._span

    def _call(
        self,
        original: Callable[..., object],
        module: torch.nn.Module,
        *args: object,
        **kwargs: object,
    ) -> object:
        if self._inside or threading.get_ident() != self._thread:
            return original(module, *args, **kwargs)
        self._controller.check()
        self._inside = True
        try:
            return self._outermost(original, module, args, kwargs)
        finally:
            self._inside = False

    def _outermost(
        self,
        original: Callable[..., object],
        module: torch.nn.Module,
        args: tuple[object, ...],
        kwargs: dict[str, object],
    ) -> object:
        """Handle the call of a module from outside any other."""
        recorder = self._recorder
        if self._calls.decoding:
            return self._calls.decoding.forward(original, module, args, kwargs)
        if recorder.rollouts and next(module.parameters(), None) is not None:
            recorder.rollouts.model_called(module, kwargs)
        foreign = recorder.span if recorder.span is not self._span else None
        if (foreign and not foreign.outline) or next(module.parameters(), None) is None:
            return original(module, *args, **kwargs)
        if foreign:  # a trainer's micro-batch, with a loss that the user wrote
            return self._models.forward(foreign, original, module, args, kwargs)
        if type(module).__module__.startswith("deepspeed"):
            self._scheduler.forbid_skipping("DeepSpeed's engine counts every pass")
        outline = self._span.outline if self._span else None
        if outline and not (outline.calls or torch.is_grad_enabled()):
            self._give_up_if_evaluating(module)
        if self._span is None and not torch.is_grad_enabled():
            name = ("forward", serial_of(module), module.training)
            return self._calls.call(name, functools.partial(original, module), args, kwargs)
        if recorder.tracker.in_trainer:
            return original(module, *args, **kwargs)
        span = self._span or self._open_at_call(module, by_position_or_name(args, kwargs))
        return self._models.forward(span, original, module, args, kwargs)

    def _give_up_if_evaluating(self, module: torch.nn.Module) -> None:
        """Close the span if this call without gradients is an evaluation.

        A module in eval mode with no trained weights is taken for a frozen teacher, whose call is
        part of the micro-batch.
        """
        if not module.training and any(weight.requires_grad for weight in module.parameters()):
            self._paired = False
            self._give_up()

    def _open_at_call(self, module: torch.nn.Module, inputs: dict[int | str, object]) -> Span:
        if self._recorder.tracker.phase == "evaluation":  # A skipped call would not show its end.
            self._recorder.tracker.enter("forward")
        first = self._scheduler.micro_batches == 0 and len(self._arrivals) == 1
        if first and _has_tensors(self._arrivals[0]):
            return self._open(self._arrivals[0], None)
        with self._recorder.aside():
            own = describe_on_gpu(inputs)
        if len(self._arrivals) == 1:
            own.rows = self._arrivals[0].rows
        return self._open(own, (serial_of(module), module.training))

    def _backward(self, original: Callable[..., object], *args: object, **kwargs: object) -> object:
        recorder, span = self._recorder, self._span
        run = functools.partial(original, *args, **kwargs)
        if self._inside:
            return run()
        if recorder.tracker.in_trainer:
            self._backward_in(recorder.span, run)
            trainer, is_skipped = recorder.tracker.trainer, recorder.span and not recorder.span.ran
            if is_skipped and trainer and trainer.shows_gradients:
                self._scheduler.lend_gradients()
            return None
        if span is None or kwargs.get("retain_graph") or (len(args) > 2 and args[2]):
            self._scheduler.forbid_skipping("one autograd graph serves several backward passes")
        self._backward_in(span, run)
        if span is not None and span.ran is None:
            recorder.tracker.backward_passes += 1
            self._scheduler.lend_gradients()
        self._paired, self._span = len(self._arrivals) == 1, None
        self._arrivals.clear()
        if span is not None and span is recorder.span:
            recorder.end()
        return None

    def _backward_in(self, span: Span | None, run: Callable[[], object]) -> object:
        self._inside = True
        try:
            return self._models.backward(span, run) if span and span.outline else run()
        finally:
            self._inside = False


def _has_tensors(info: BatchInfo) -> bool:
    """Whether this batch is ready for the model, so that another can be run in its place."""
    fields = info.signature.fields
    collated = any(len(field.shape) > 1 for field in fields)
    return isinstance(info, PrefetchedBatch) and collated and all(f.dtype != "text" for f in fields)
