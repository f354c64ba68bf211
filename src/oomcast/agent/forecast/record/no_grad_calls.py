"""Calls that need no gradient, as in evaluation and generation.

What the job does with their results is always executed, since that is where predictions pile up.
"""

from __future__ import annotations

import collections
import time
from typing import Any

from oomcast.agent import patching, pytree
from oomcast.agent.forecast.model.template_store import Role
from oomcast.agent.forecast.record.decoding import DecodingShortcut
from oomcast.agent.forecast.record.gpu_batches import describe_on_gpu
from oomcast.agent.forecast.record.outputs import OutputStubs
from oomcast.agent.forecast.record.spans import Span, SpanRecorder
from oomcast.agent.observe.batches import BatchInfo

SLOW_SHARE = 0.03  # of the time budget: a call this slow is executed only for heavier batches
LIMITS = ("max_length", "max_new_tokens", "num_beams", "num_return_sequences")
STATEFUL = ("past_key_values", "cache_params")  # a model changes these in place


def _limits(model: Any, kwargs: dict[str, Any]) -> str:
    """A job may change these between calls, and the arguments would not show it."""
    config = kwargs.get("generation_config") or getattr(model, "generation_config", None)
    return repr([getattr(config, name, None) for name in LIMITS])


class NoGradCalls:
    def __init__(self, recorder: SpanRecorder) -> None:
        self._recorder = recorder
        self._outputs: dict[Role, OutputStubs] = collections.defaultdict(OutputStubs)
        self._seconds: dict[Role, float] = {}
        self.decoding: DecodingShortcut | None = None

    def install(self) -> None:
        @patching.when_imported("transformers.generation.utils")
        def _(module: Any) -> None:
            patching.wrap(module.GenerationMixin, "generate")(self._generate)

        @patching.when_imported("transformers.generation.stopping_criteria")
        def _(module: Any) -> None:
            patching.wrap(module.MaxLengthCriteria, "__call__")(self._check_length)

    def _check_length(self, original: Any, limit: Any, ids: Any, *args: Any, **kwargs: Any) -> Any:
        if self.decoding and self._recorder.may_skip:
            self.decoding.left = limit.max_length - ids.shape[-1]
        return original(limit, ids, *args, **kwargs)

    def _generate(self, original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        self._recorder.covered.add("generation")
        outer, self.decoding = self.decoding, DecodingShortcut()
        try:
            return self.call(
                ("generate", id(model), _limits(model, kwargs)), original, model, args, kwargs
            )
        finally:
            self._recorder.hurried_decoding |= self.decoding.hurried
            self.decoding = outer

    def call(
        self, name: Role, original: Any, owner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        recorder = self._recorder
        if recorder.span or any(kwargs.get(key) is not None for key in STATEFUL):
            return original(owner, *args, **kwargs)
        inputs: dict[Any, Any] = dict(enumerate(args)) | kwargs
        role = (name, *(item for item in inputs.items() if isinstance(item[1], pytree.PLAIN)))
        arguments, own = pytree.tensors(inputs), self._describe(inputs)
        index = recorder.schedule.batches.add(own.signature, own.counts, own.longest_first())
        stub = self._outputs[role].make_stub(arguments) if self._knows(role, own) else None
        if stub:
            with recorder.within(span := Span(role, None, index)):
                result = stub(span)
        else:
            # Alone, a first call that left a workspace behind would pass for the usual thing.
            span = Span(role, own, index, kept=True, sample=role in self._seconds)
            with recorder.within(span):
                began = time.monotonic()
                result = original(owner, *args, **kwargs)
                self._seconds[role] = time.monotonic() - began
                self._outputs[role].add_sample(arguments, result, span)
        if recorder.activity != "training":
            recorder.close_stage()
        return result

    def _describe(self, inputs: dict[Any, Any]) -> BatchInfo:
        with self._recorder.aside():
            batch = next((value for value in inputs.values() if hasattr(value, "keys")), None)
            alone = batch is not None and len(pytree.tensors(batch)) == len(pytree.tensors(inputs))
            own = describe_on_gpu(batch if alone else inputs)
        latest = self._recorder.tracker.latest
        if latest and latest.signature[1:3] == own.signature[1:3]:
            own.rows, own.row_lengths = latest.rows, latest.row_lengths
        return own

    def _knows(self, role: Role, own: BatchInfo) -> bool:
        recorder = self._recorder
        if not recorder.may_skip or recorder.disagreements[role] > 1:
            return False
        point = recorder.store.point(own.signature, own.counts)
        slow = self._seconds.get(role, 0) > SLOW_SHARE * recorder.request.time_budget
        return recorder.store.covers(role, point) or (
            (slow or not recorder.thorough) and recorder.store.bounds(role, point)
        )
