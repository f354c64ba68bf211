"""Where a job is: its step, its phase and its batches. The same on a virtual and a real GPU."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import optimizer as optimizers

from oomcast.agent import patching
from oomcast.agent.observe.batches import BatchInfo, Loaders

MAX_BATCHES = 4096  # that are remembered for one step, in case it never ends
TRAINER_PHASES = {
    "evaluate": "evaluation",
    "predict": "evaluation",
    "save_model": "checkpoint",
    "_save_checkpoint": "checkpoint",
    "_load_from_checkpoint": "checkpoint",
    "_load_optimizer_and_scheduler": "checkpoint",
    "_load_best_model": "checkpoint",
}


class Listener:
    """Override what you need, and append to `tracker().listeners`."""

    def phase_changed(self, phase: str) -> None:
        """One of setup, forward, backward, optimizer, evaluation and checkpoint."""

    def batch_fetched(self, batch: BatchInfo) -> None:
        """The job has taken a batch from a loader, in any phase."""

    def training_began(self, trainer: Any) -> None:
        """A Trainer has prepared its model and optimizer, and is about to take its first step."""

    def training_ended(self, trainer: Any) -> None:
        """A Trainer has taken its last step."""

    def optimizer_began(self, optimizer: Any) -> None:
        """Gradients exist. Wrappers and sharding can make this happen several times in a step."""

    def optimizer_ended(self, optimizer: Any) -> None:
        """Its state exists."""

    def step_ended(self, step: int, batches: list[BatchInfo]) -> None:
        """Steps count from 1, or on from a checkpoint. Evaluation and saving come afterwards."""


class Tracker:
    def __init__(self) -> None:
        self.listeners: list[Listener] = []
        self.loaders = Loaders(self.fetched)
        self.phase = "setup"
        self.steps_done = 0
        self.total_steps: int | None = None
        self.batches: list[BatchInfo] = []  # fetched for the step under way
        self.latest: BatchInfo | None = None  # the last one fetched, for training or not
        self.backward_passes = 0  # in the step under way
        self.in_trainer = False
        self._trainer: Callable[[], Any] = lambda: None
        self._enclosing = 0
        self._optimizers = 0
        self._awaiting_forward: Any = None

    @property
    def trainer(self) -> Any:
        """The Trainer that last began to train, while it is alive."""
        return self._trainer()

    def install(self) -> None:
        self.loaders.install()
        self._await_forward()
        optimizers.register_optimizer_step_pre_hook(self._before_optimizer)
        optimizers.register_optimizer_step_post_hook(self._after_optimizer)
        patching.wrap(torch.autograd, "backward")(self._backward)
        patching.wrap(torch.nn.Module, "train")(self._switch_mode)
        patching.wrap(torch, "save")(self._within("checkpoint"))
        patching.when_imported("transformers.trainer")(self._watch_trainer)
        patching.when_imported("transformers.modeling_utils")(self._watch_saving)
        patching.when_imported("accelerate.accelerator")(self._watch_accelerate)
        patching.when_imported("deepspeed.runtime.engine")(self._watch_deepspeed)

    def enter(self, phase: str) -> None:
        if phase != self.phase and not self._enclosing:
            self.phase = phase
            for listener in self.listeners:
                listener.phase_changed(phase)

    def fetched(self, batch: BatchInfo) -> None:
        self.latest = batch
        if not self._enclosing and self.phase != "setup" and not self.in_trainer:
            self.enter("forward" if torch.is_grad_enabled() else "evaluation")
        if self.phase == "setup" or not (self.in_trainer or self.backward_passes):
            self.batches.clear()  # the last one led to no training
        if not self._enclosing and len(self.batches) < MAX_BATCHES:
            self.batches.append(batch)
        for listener in self.listeners:
            listener.batch_fetched(batch)

    def _end_step(self, step: int) -> None:
        batches, self.batches = self.batches, []
        self.steps_done, self.backward_passes = step, 0
        for listener in self.listeners:
            listener.step_ended(step, batches)
        self.enter("forward")

    def _within(self, phase: str) -> Callable[..., Any]:
        """A wrapper for a call that is in one phase from start to end, whatever it does."""

        def wrapper(original: Any, *args: Any, **kwargs: Any) -> Any:
            previous = self.phase
            self.enter(phase)
            self._enclosing += 1
            try:
                result = original(*args, **kwargs)
            finally:
                self._enclosing -= 1
            self.enter(previous)  # not after an exception, which belongs to this phase
            return result

        return wrapper

    def _await_forward(self) -> None:
        """A global hook slows every module down, so it stays only while the phase is in doubt."""
        if self._awaiting_forward is None:
            register = torch.nn.modules.module.register_module_forward_pre_hook
            self._awaiting_forward = register(self._before_forward)

    def _before_forward(self, module: Any, arguments: Any) -> None:
        if self._awaiting_forward is not None and not _is_compiling():
            self._stop_awaiting()
            self.enter("forward" if torch.is_grad_enabled() else "evaluation")

    def _stop_awaiting(self) -> None:
        if self._awaiting_forward is not None:
            self._awaiting_forward.remove()
            self._awaiting_forward = None

    def _switch_mode(self, original: Any, module: Any, mode: bool = True) -> Any:
        if module.training != mode and not self.in_trainer:
            self._await_forward()
        return original(module, mode)

    def _backward(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        if self.phase == "backward":  # reentrant checkpointing
            return original(*args, **kwargs)
        self.enter("backward")
        self.backward_passes += 1
        result = original(*args, **kwargs)
        self.enter("forward")
        return result

    def _before_optimizer(self, optimizer: Any, *_: Any) -> None:
        self.enter("optimizer")
        for listener in self.listeners:
            listener.optimizer_began(optimizer)

    def _after_optimizer(self, optimizer: Any, *_: Any) -> None:
        for listener in self.listeners:
            listener.optimizer_ended(optimizer)
        self.updated()

    def updated(self) -> None:
        """An optimizer has stepped."""
        if self.in_trainer or self._enclosing:
            return
        if self.backward_passes:  # of several optimizers, the first one ends the step
            self._end_step(self.steps_done + 1)
        self.enter("forward")

    def _watch_deepspeed(self, module: Any) -> None:
        @patching.wrap(module.DeepSpeedEngine, "_take_model_step")
        def _(original: Any, *args: Any, **kwargs: Any) -> Any:  # steps once for each partition
            result = self._within("optimizer")(original, *args, **kwargs)
            self.updated()
            return result

    def _watch_accelerate(self, module: Any) -> None:
        for name in ("save_state", "load_state", "get_state_dict", "save_model"):
            patching.wrap(module.Accelerator, name, optional=True)(self._within("checkpoint"))

        @patching.wrap(module.Accelerator, "clip_grad_norm_")
        def _(original: Any, *args: Any, **kwargs: Any) -> Any:  # the update starts here
            self.enter("optimizer")
            return original(*args, **kwargs)

    def _watch_saving(self, module: Any) -> None:
        patching.wrap(module.PreTrainedModel, "save_pretrained")(self._within("checkpoint"))

    def _watch_trainer(self, module: Any) -> None:
        for name, phase in TRAINER_PHASES.items():
            patching.wrap(module.Trainer, name, optional=True)(self._within(phase))
        # The handler is told of every step, by subclasses that have their own loop too.
        handler = module.CallbackHandler
        patching.wrap(handler, "on_train_begin")(self._train_begins)
        patching.wrap(handler, "on_step_end")(self._trainer_step_ends)
        patching.wrap(handler, "on_train_end")(self._train_ends)

        @patching.wrap(module.Trainer, "__init__")
        def _(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> None:
            original(trainer, *args, **kwargs)
            _trainers.add(trainer)

    def _train_begins(self, original: Any, handler: Any, *args: Any, **kwargs: Any) -> Any:
        control = original(handler, *args, **kwargs)
        trainer = next((t for t in _trainers if t.callback_handler is handler), None)
        if trainer is not None:
            self._trainer, self.in_trainer = weakref.ref(trainer), True
            self.steps_done, self.total_steps = trainer.state.global_step, trainer.state.max_steps
            self.batches, self.backward_passes = [], 0
            self._stop_awaiting()
            for listener in self.listeners:
                listener.training_began(trainer)
            self.enter("forward")
        return control

    def _trainer_step_ends(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        if self.in_trainer:
            self._end_step(self.trainer.state.global_step)
        return original(*args, **kwargs)

    def _train_ends(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        if self.in_trainer:
            self.in_trainer = False
            for listener in self.listeners:
                listener.training_ended(self.trainer)
        return original(*args, **kwargs)


_trainers: weakref.WeakSet[Any] = weakref.WeakSet()
_is_compiling = getattr(torch.compiler, "is_compiling", lambda: False)


@functools.cache
def tracker() -> Tracker:
    """The process's one tracker. The first call installs its patches."""
    instance = Tracker()
    instance.install()
    return instance
