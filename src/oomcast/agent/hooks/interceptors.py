"""Lets several parts of oomcast run code around a trainer's calls, in one stated order."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Hashable
from typing import Any, Literal, NamedTuple, TypeVar

import torch

from oomcast.agent.hooks.adapter import TrainerAdapter
from oomcast.common.terms import Phase

T = TypeVar("T")


class Layer(enum.IntEnum):
    """The order of interceptors, from the outermost to the one nearest the trainer.

    The order affects results, and it does not depend on which part was installed first.
    """

    # A forecast decides whether a micro-batch runs at all. Whatever the guard then does with it,
    # such as running it in three parts, must be recorded as that one micro-batch.
    FORECAST = enum.auto()
    GUARD = enum.auto()
    OVERRIDES = enum.auto()
    TRAITS = enum.auto()
    # The others act on the step and the phase, so the tracker must have updated them by then.
    OBSERVE = enum.auto()


class Routine(NamedTuple):
    """A whole evaluation or a save during training. Equal routines allocate alike."""

    kind: Literal["evaluation", "checkpoint"]
    variant: Hashable = None


class Interceptor:
    """Runs code around a trainer's calls. Override what you need, and give it to `hooks.intercept`.

    A method that takes `proceed` calls it to run the next interceptor, and in the end the trainer.
    """

    def model_given(self, model: torch.nn.Module | None) -> torch.nn.Module | None:
        """A trainer is being created for this model. Return the model that it should get."""
        return model

    def training_began(self, trainer: TrainerAdapter) -> None:
        """The trainer has prepared its model and optimizer, and is about to take its first step."""

    def training_ended(self, trainer: TrainerAdapter) -> None:
        """The trainer has taken its last step."""

    def train(self, proceed: Callable[[], T], trainer: TrainerAdapter) -> T:
        """Surrounds a whole training run."""
        return proceed()

    def evaluate(self, proceed: Callable[[], T], trainer: TrainerAdapter) -> T:
        """Surrounds a whole evaluation or prediction, during training or apart from it."""
        return proceed()

    def phase(self, proceed: Callable[[], T], phase: Phase) -> T:
        """Surrounds a call that is in one phase from start to end, such as saving the model."""
        return proceed()

    def routine(self, proceed: Callable[[], T], trainer: TrainerAdapter, routine: Routine) -> T:
        """Surrounds the costly core of an evaluation, or of saving a checkpoint."""
        return proceed()

    def training_step(
        self,
        proceed: Callable[[object], torch.Tensor],
        trainer: TrainerAdapter,
        step: StepCall,
    ) -> torch.Tensor:
        """Surrounds one micro-batch's forward and backward pass. `proceed` takes a batch."""
        return proceed(step.batch)

    def prediction_step(
        self, proceed: Callable[[object], T], trainer: TrainerAdapter, step: StepCall
    ) -> T:
        """Surrounds the forward pass of one evaluation batch. `proceed` takes a batch."""
        return proceed(step.batch)

    def step_end(self, proceed: Callable[[], None], trainer: TrainerAdapter) -> None:
        """Surrounds the callbacks that follow an optimizer step."""
        proceed()

    def count_flops(self, proceed: Callable[[], int], trainer: TrainerAdapter) -> int:
        """Surrounds the trainer's count of a micro-batch's arithmetic, which it only logs."""
        return proceed()


class StepCall(NamedTuple):
    """The arguments of one training step or prediction step."""

    model: torch.nn.Module
    batch: Any
    args: tuple[object, ...]  # those after the model and the batch
    kwargs: dict[str, object]


_registered: dict[Layer, Interceptor] = {}


def register(layer: Layer, interceptor: Interceptor) -> None:
    """Put an interceptor in its layer, in place of any that is there."""
    _registered[layer] = interceptor


def in_order() -> list[Interceptor]:
    """The interceptors, outermost first."""
    return [_registered[layer] for layer in sorted(_registered)]


def run(method: Callable[..., Any], call: Callable[[], T], *details: object) -> T:
    """Make `call` inside each interceptor's `method`, which is one such as `Interceptor.train`."""
    for own in _overrides(method):
        call = functools.partial(own, call, *details)
    return call()


def run_step(
    method: Callable[..., Any], call: Callable[[object], T], trainer: TrainerAdapter, step: StepCall
) -> T:
    """Like `run`, for a step. Each interceptor sees the batch that the one outside it chose."""
    for own in _overrides(method):
        call = functools.partial(_with_batch, own, call, trainer, step)
    return call(step.batch)


def _with_batch(
    own: Callable[..., T],
    proceed: Callable[[object], T],
    trainer: TrainerAdapter,
    step: StepCall,
    batch: object,
) -> T:
    return own(proceed, trainer, step._replace(batch=batch))


def _overrides(method: Callable[..., Any]) -> list[Callable[..., Any]]:
    """Each interceptor's own version of a method, innermost first."""
    bound = [getattr(each, method.__name__) for each in reversed(in_order())]
    return [own for own in bound if own.__func__ is not method]
