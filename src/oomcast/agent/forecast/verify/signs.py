"""Cheap signs that a job has changed, which are looked for in every step, executed or not."""

from __future__ import annotations

import functools
import itertools
import operator
import weakref
from collections.abc import Hashable, Iterable
from dataclasses import dataclass

import torch

from oomcast.agent.forecast.model.trace import AllocationTrace
from oomcast.agent.forecast.record import owners
from oomcast.agent.forecast.record.spans import Span, SpanRecorder
from oomcast.agent.forecast.replay.summary import SLIGHT_LEAK
from oomcast.agent.forecast.verify.change_log import ChangeLog
from oomcast.agent.virtual_gpu import torch_private
from oomcast.agent.virtual_gpu.journal import format_site
from oomcast.agent.virtual_gpu.machine import machine

FIRST_SIGHTINGS = 3  # of a survivor, which show how many like it are usually alive
_parameters, _requires_grad = map(operator.attrgetter, ("_parameters", "requires_grad"))
_is_not_none = functools.partial(operator.is_not, None)


class _Model:
    """The weights of one model. It refers to them weakly, so that the job can free any of them."""

    def __init__(self, modules: Iterable[torch.nn.Module]) -> None:
        self.modules = weakref.WeakSet(modules)
        self._references = [weakref.ref(each, machine.weights_changed) for each in self.modules]
        self._version, self._trainable = -1, 0
        self.seen = {self.trainable()}

    def trainable(self) -> int:
        """Return a hash of which weights are trained. It looks only if that may have changed."""
        if self._version != machine.weights_version:
            self._version, self._trainable = machine.weights_version, self._look()
        return self._trainable

    def _look(self) -> int:
        modules = filter(_is_not_none, map(weakref.ref.__call__, self._references))
        weights = itertools.chain.from_iterable(map(dict.values, map(_parameters, modules)))
        return hash(tuple(map(_requires_grad, filter(_is_not_none, weights))))


class TrainableWeights:
    """Notices that other weights are trained than before.

    A job may go back and forth between a few sets, as a GAN does. Each set that comes up while the
    templates are being learned gets templates of its own, and is no change when it comes again.
    """

    def __init__(self) -> None:
        self.variant: Hashable = ()  # tells those sets apart
        self._models = weakref.WeakKeyDictionary[torch.nn.Module, _Model]()

    def changed(self, learning: bool) -> bool:
        """Look at the models before a micro-batch."""
        changed, variant = False, []
        with torch_private.without_function_mode():
            for known in owners.models.known():
                if known not in self._models:
                    self._models[known] = _Model(self._unwatched(known))
                model = self._models[known]
                if (trainable := model.trainable()) not in model.seen:
                    changed = True
                    model.seen = {trainable, *(model.seen if learning else ())}
                if len(model.seen) > 1:
                    variant.append(trainable)
        self.variant = tuple(variant)
        return changed

    def _unwatched(self, model: torch.nn.Module) -> list[torch.nn.Module]:
        """Return a model's modules that have weights, but not those of a model that it wraps."""
        watched = {module for other in self._models.values() for module in other.modules}
        return [each for each in model.modules() if each._parameters and each not in watched]


@dataclass
class _Sightings:
    """The micro-batches that have left a survivor of one key."""

    late_from: int = 0  # the position of the first, if the templates were learned without it
    usual: int = 0  # the most that were alive at the end of one of the first few
    count: int = 0
    positions: tuple[int, int] = (0, 0)  # of the last two


class KeptTensors:
    """Notices that the job has begun to keep a tensor which it used to free, such as its logits."""

    def __init__(self, recorder: SpanRecorder, log: ChangeLog) -> None:
        self._recorder, self._log = recorder, log
        self._sightings: dict[int, _Sightings] = {}
        recorder.before_sample.append(self._span_ended)
        recorder.on_relearn.append(self._sightings.clear)

    def _span_ended(self, span: Span, trace: AllocationTrace) -> None:
        recorder, log = self._recorder, self._log
        if span.kind != "step" or span.regime != recorder.regime or log.irregular:
            return
        kept = []
        for slot, key in trace.survivors:
            if key not in self._sightings:
                self._sightings[key] = _Sightings(0 if span.in_warm_up else recorder.position)
            seen, alive = self._sightings[key], len(recorder.builder.queues[key])
            if seen.late_from:
                if alive >= FIRST_SIGHTINGS:
                    kept.append((trace.allocations[slot], seen.late_from - 1, seen.late_from))
            elif seen.count < FIRST_SIGHTINGS:
                seen.usual = max(seen.usual, alive)
            elif alive > seen.usual and seen.usual < FIRST_SIGHTINGS:  # else a leak from the start
                kept.append((trace.allocations[slot], *seen.positions))
            seen.count, seen.positions = seen.count + 1, (seen.positions[1], recorder.position)
        size = sum(allocation.size for allocation, _, _ in kept)
        if size >= SLIGHT_LEAK and not recorder.request.guard:
            # The tensor that was not freed is the last one. The one before that still was.
            largest, after, made = max(kept, key=lambda each: each[0].size)
            after = min(after, made - 1)
            site = format_site(largest.site)
            change = log.found("kept", after, log.last_predicted <= after, size, site).change
            change.step = recorder.step_at(made)
