"""The calls that end a step. They are always the same, so they are executed only at first."""

from __future__ import annotations

import collections
import functools
from typing import Any

import torch

from oomcast.agent import patching
from oomcast.agent.forecast.record.outputs import Outputs
from oomcast.agent.forecast.record.scheduler import Pilot
from oomcast.agent.forecast.record.spans import NOTHING, Piece


class _Updates:
    def __init__(self, pilot: Pilot) -> None:
        self._pilot, self._session = pilot, pilot.session
        self._calls = collections.Counter[str]()  # in this step
        self._outputs: dict[Any, Outputs] = collections.defaultdict(Outputs)
        self._patched: set[type] = set()
        self._session.after_step.append(self._calls.clear)

    def call(self, name: str, original: Any, *args: Any, **kwargs: Any) -> Any:
        pilot, session = self._pilot, self._session
        if session.piece or session.activity != "training" or not pilot.passes:
            return original(*args, **kwargs)
        self._calls[name] += 1
        role = (name, pilot.run, self._calls[name])
        imitate = self._outputs[role].imitation([]) if session.library.knows(role) else None
        if imitate is None or pilot.warming:
            with session.within(piece := Piece(role, NOTHING, kept=True, sample=pilot.step > 0)):
                result = original(*args, **kwargs)
                self._outputs[role].learn([], result, piece)
                return result
        with session.within(piece := Piece(role, None)):
            if name == "zero_grad" and (pilot.ran_in_step or not session.tracker.in_trainer):
                return original(*args, **kwargs)
            if name == "step":
                session.tracker.updated()
            return imitate(piece)

    def call_in_trainer(self, name: str, original: Any, *args: Any, **kwargs: Any) -> Any:
        """Elsewhere these wrappers decide for themselves whether it is time to update."""
        if self._session.tracker.in_trainer:
            return self.call(name, original, *args, **kwargs)
        return original(*args, **kwargs)

    def step(self, original: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if any(map(callable, (*args, *kwargs.values()))):  # a closure runs the passes in here
            self._pilot.can_imitate = False
            return original(optimizer, *args, **kwargs)
        return self.call("step", original, optimizer, *args, **kwargs)

    def created(self, original: Any, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        if type(optimizer) not in self._patched:  # each class has a `step` of its own
            self._patched.add(type(optimizer))
            patching.wrap(type(optimizer), "step")(self.step)


def install(pilot: Pilot) -> None:
    updates = _Updates(pilot)
    patching.wrap(torch.optim.Optimizer, "__init__")(updates.created)
    patching.wrap(torch.nn.utils, "clip_grad_norm_")(functools.partial(updates.call, "clip"))
    for owner in (torch.nn.Module, torch.optim.Optimizer):
        patching.wrap(owner, "zero_grad")(functools.partial(updates.call, "zero_grad"))

    @patching.when_imported("accelerate.accelerator")
    def _(module: Any) -> None:
        for owner, method, name in (
            (module.Accelerator, "clip_grad_norm_", "clip"),
            (module.AcceleratedOptimizer, "step", "step"),
        ):
            patching.wrap(owner, method)(functools.partial(updates.call_in_trainer, name))
