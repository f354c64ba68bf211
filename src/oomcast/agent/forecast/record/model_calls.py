"""Executes or skips the calls of a model, and the backward pass, within one micro-batch."""

from __future__ import annotations

import collections
import math
from collections.abc import Callable

import torch

from oomcast.agent import pytree
from oomcast.agent.forecast.record.outputs import OutputStubs
from oomcast.agent.forecast.record.serials import serial_of
from oomcast.agent.forecast.record.spans import Span, SpanRecorder
from oomcast.agent.forecast.verify.counters import Counters


class ModelCalls:
    """Makes up a model's results in a skipped span, while the job's own code around it runs.

    It serves the spans that have an outline, and adds each call to that.
    """

    def __init__(self, recorder: SpanRecorder, counters: Counters) -> None:
        self._journal, self._counters = recorder.journal, counters
        self._outputs: dict[tuple[int, int], OutputStubs] = collections.defaultdict(OutputStubs)
        recorder.on_relearn.append(self._outputs.clear)

    def forward(
        self,
        span: Span,
        original: Callable[..., object],
        module: torch.nn.Module,
        args: tuple[object, ...],
        kwargs: dict[str, object],
    ) -> object:
        assert span.outline is not None
        call = (serial_of(module), span.outline.calls)
        arguments, outputs = pytree.tensors((args, kwargs)), self._outputs[call]
        switches = [value for value in (*args, *kwargs.values()) if isinstance(value, bool)]
        modes = (module.training, torch.is_grad_enabled(), torch.is_autocast_enabled())
        elements = sum(math.prod(argument.shape) for argument in arguments)
        with span.outline.call(self._journal, (*call, *modes, *switches), elements):
            if span.ran is None and (stub := outputs.make_stub(arguments)):
                span.has_stubs = True
                return stub(span)
            with self._counters.watching(call, module):
                result = original(module, *args, **kwargs)
        outputs.add_sample(arguments, result, span)
        return result

    def backward(self, span: Span, run: Callable[[], object]) -> object:
        assert span.outline is not None
        with span.outline.leaving_out(self._journal):
            return None if span.ran is None else run()
