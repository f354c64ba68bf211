"""Tracks where a job is: its optimizer step, its phase and the batches of that step."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import TypeVar

import torch
from torch.optim import optimizer as optimizers

from oomcast.agent import hooks, patching
from oomcast.agent.hooks.adapter import TrainerAdapter
from oomcast.agent.hooks.interceptors import Interceptor, Layer
from oomcast.agent.observe.batches import BatchInfo
from oomcast.agent.observe.compiled import NextCall, Untraced, is_compiling
from oomcast.agent.observe.loaders import Loaders
from oomcast.common.catalog.frameworks import UNSLOTH_EXPORTS
from oomcast.common.terms import ROLLOUT_PHASES, Phase

T = TypeVar("T")
MAX_BATCHES = 4096  # that are remembered for one step, in case it never ends


def closure_among(
    args: tuple[object, ...], kwargs: dict[str, object]
) -> Callable[..., object] | None:
    """The closure among the arguments of an optimizer's `step`, if it was given one."""
    closure = args[0] if args else kwargs.get("closure")
    return closure if callable(closure) else None


def with_closure(
    args: tuple[object, ...], kwargs: dict[str, object], old: object, new: object
) -> tuple[tuple[object, ...], dict[str, object]]:
    """The same arguments, with another closure."""
    named = {name: new if value is old else value for name, value in kwargs.items()}
    return tuple(new if value is old else value for value in args), named


class Listener:
    """Is told of a job's progress. Override what you need, and append to `tracker().listeners`."""

    def phase_changed(self, phase: Phase) -> None:
        """The job has entered another phase."""

    def batch_fetched(self, batch: BatchInfo) -> None:
        """The job has taken a batch from a loader, in any phase."""

    def training_began(self, trainer: TrainerAdapter) -> None:
        """A trainer has prepared its model and optimizer, and is about to take its first step."""

    def training_ended(self, trainer: TrainerAdapter) -> None:
        """A trainer has taken its last step."""

    def optimizer_began(self, optimizer: torch.optim.Optimizer) -> None:
        """An optimizer is about to step. With wrappers, this can come several times in a step."""

    def optimizer_ended(self, optimizer: torch.optim.Optimizer) -> None:
        """An optimizer has stepped, so its state now exists."""

    def step_ended(self, step: int, batches: list[BatchInfo]) -> None:
        """An optimizer step has ended, and any evaluation or saving is still to come.

        Steps count from 1, or on from the checkpoint that was resumed.
        """


class Tracker:
    """The one source of the job's step and phase, which it passes on to its listeners.

    A trainer says when its steps end. In a loop written by hand, the first optimizer that steps
    after a backward pass ends the step.
    """

    def __init__(self) -> None:
        self.listeners: list[Listener] = []
        self.loaders = Loaders(self.fetched)
        self.phase: Phase = "setup"
        self.steps_done = 0
        self.total_steps: int | None = None
        self.batches: list[BatchInfo] = []  # fetched for the step under way
        self.latest: BatchInfo | None = None  # the last one fetched, for training or not
        self.backward_passes = 0  # in the step under way
        self.in_trainer = False
        self._trainer: Callable[[], TrainerAdapter | None] = lambda: None
        # A weak reference to the library's own object, which its adapter can outlive.
        self.native_trainer: Callable[[], object] = lambda: None
        self._fixed_depth = 0  # calls under way that keep one phase from start to end
        # While the phase is in doubt, the next call of any module tells training from evaluation.
        self._next_call = NextCall(self._before_forward)

    @property
    def trainer(self) -> TrainerAdapter | None:
        """The trainer that last began to train, while it is alive."""
        return None if self.native_trainer() is None else self._trainer()

    def install(self) -> None:
        self.loaders.install()
        self._next_call.start()
        optimizers.register_optimizer_step_pre_hook(Untraced(self._before_optimizer))
        optimizers.register_optimizer_step_post_hook(Untraced(self._after_optimizer))
        patching.wrap(torch.autograd, "backward")(Untraced(self._backward))
        patching.wrap(torch.nn.Module, "train")(self._switch_mode)
        patching.wrap(torch, "save")(functools.partial(self.call_in_phase, "checkpoint"))
        hooks.intercept(Layer.OBSERVE, _TrainerEvents(self))
        patching.when_imported("transformers.modeling_utils")(self._watch_saving)
        patching.when_imported("accelerate.accelerator")(self._watch_accelerate)
        patching.when_imported("deepspeed.runtime.engine")(self._watch_deepspeed)
        patching.when_imported("unsloth.save")(self._watch_unsloth)

    def enter(self, phase: Phase) -> None:
        """Move to this phase, unless the job is inside a call that keeps its own."""
        if phase != self.phase and not self._fixed_depth:
            self.phase = phase
            for listener in self.listeners:
                listener.phase_changed(phase)

    def call_in_phase(
        self, phase: Phase, function: Callable[..., T], /, *args: object, **kwargs: object
    ) -> T:
        """Make a call that is in one phase from start to end, whatever it does."""
        previous = self.phase
        self.enter(phase)
        self._fixed_depth += 1
        try:
            result = function(*args, **kwargs)
        finally:
            self._fixed_depth -= 1
        self.enter(previous)  # An exception skips this, because it belongs to the call's phase.
        return result

    def fetched(self, batch: BatchInfo) -> None:
        """The job has received a batch from a loader."""
        self.latest = batch
        if not self._fixed_depth and self.phase != "setup" and not self.in_trainer:
            self.enter("forward" if torch.is_grad_enabled() else "evaluation")
        if self.phase == "setup" or not (self.in_trainer or self.backward_passes):
            self.batches.clear()  # The last batch led to no training.
        if not self._fixed_depth and len(self.batches) < MAX_BATCHES:
            self.batches.append(batch)
        for listener in self.listeners:
            listener.batch_fetched(batch)

    def updated(self) -> None:
        """An optimizer has stepped, or a forecast has skipped its step."""
        if self.in_trainer or self._fixed_depth:
            return
        if self.backward_passes:  # Of several optimizers, the first one ends the step.
            self.end_step(self.steps_done + 1)
        self.enter("forward")

    def end_step(self, step: int) -> None:
        batches, self.batches = self.batches, []
        self.steps_done, self.backward_passes = step, 0
        for listener in self.listeners:
            listener.step_ended(step, batches)
        self.enter("forward")

    def begin_training(self, trainer: TrainerAdapter) -> None:
        self._trainer, self.in_trainer = weakref.ref(trainer), True
        self.native_trainer = weakref.ref(trainer.native)
        self.steps_done, self.total_steps = trainer.steps_done, trainer.total_steps or None
        self.batches, self.backward_passes = [], 0
        self._next_call.stop()
        for listener in self.listeners:
            listener.training_began(trainer)
        self.enter("forward")

    def end_training(self, trainer: TrainerAdapter) -> None:
        if self.in_trainer:
            self.in_trainer = False
            for listener in self.listeners:
                listener.training_ended(trainer)

    def _before_forward(self, module: torch.nn.Module) -> None:
        self._next_call.stop()
        if self.phase not in ROLLOUT_PHASES:
            self.enter("forward" if torch.is_grad_enabled() else "evaluation")

    def _switch_mode(
        self, original: Callable[..., T], module: torch.nn.Module, mode: bool = True
    ) -> T:
        if not is_compiling() and module.training != mode and not self.in_trainer:
            self._next_call.start()
        return original(module, mode)

    def _backward(self, original: Callable[..., T], *args: object, **kwargs: object) -> T:
        if self.phase == "backward":  # Reentrant checkpointing calls backward within backward.
            return original(*args, **kwargs)
        self.enter("backward")
        self.backward_passes += 1
        result = original(*args, **kwargs)
        self.enter("forward")
        return result

    def _before_optimizer(
        self, optimizer: torch.optim.Optimizer, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> tuple[tuple[object, ...], dict[str, object]] | None:
        """Enter the optimizer's phase: now, or else whenever its closure has run the passes."""
        closure = closure_among(args[1:], kwargs)
        if closure is None:
            self._update_begins(optimizer)
            return None

        @functools.wraps(closure)
        def followed(*args: object, **kwargs: object) -> object:
            self.enter("forward")
            loss = closure(*args, **kwargs)
            self._update_begins(optimizer)
            return loss

        return with_closure(args, kwargs, closure, followed)

    def _update_begins(self, optimizer: torch.optim.Optimizer) -> None:
        self.enter("optimizer")
        for listener in self.listeners:
            listener.optimizer_began(optimizer)

    def _after_optimizer(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        for listener in self.listeners:
            listener.optimizer_ended(optimizer)
        self.updated()

    def _watch_deepspeed(self, module: ModuleType) -> None:
        # This one call steps the optimizer once for each partition of the weights.
        @patching.wrap(module.DeepSpeedEngine, "_take_model_step")
        def _(original: Callable[..., T], *args: object, **kwargs: object) -> T:
            result = self.call_in_phase("optimizer", original, *args, **kwargs)
            self.updated()
            return result

    def _watch_accelerate(self, module: ModuleType) -> None:
        saving = functools.partial(self.call_in_phase, "checkpoint")
        for name in ("save_state", "load_state", "get_state_dict", "save_model"):
            patching.wrap(module.Accelerator, name, optional=True)(saving)

        @patching.wrap(module.Accelerator, "clip_grad_norm_")
        def _(original: Callable[..., T], *args: object, **kwargs: object) -> T:
            self.enter("optimizer")  # The update starts with the clipping.
            return original(*args, **kwargs)

    def _watch_saving(self, module: ModuleType) -> None:
        saving = functools.partial(self.call_in_phase, "checkpoint")
        patching.wrap(module.PreTrainedModel, "save_pretrained")(saving)

    def _watch_unsloth(self, module: ModuleType) -> None:
        saving = functools.partial(self.call_in_phase, "checkpoint")
        for name in UNSLOTH_EXPORTS:
            patching.wrap(module, name, optional=True)(saving)


class _TrainerEvents(Interceptor):
    """Tells the tracker what a trainer is doing."""

    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker

    def training_began(self, trainer: TrainerAdapter) -> None:
        self._tracker.begin_training(trainer)

    def training_ended(self, trainer: TrainerAdapter) -> None:
        self._tracker.end_training(trainer)

    def phase(self, proceed: Callable[[], T], phase: Phase) -> T:
        return self._tracker.call_in_phase(phase, proceed)

    def step_end(self, proceed: Callable[[], None], trainer: TrainerAdapter) -> None:
        if self._tracker.in_trainer:
            self._tracker.end_step(trainer.steps_done)
        proceed()


@functools.cache
def tracker() -> Tracker:
    """The process's one tracker. The first call installs its patches."""
    instance = Tracker()
    instance.install()
    return instance
