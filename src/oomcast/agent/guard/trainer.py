"""Puts the guard around a trainer's steps, whatever a subclass of the trainer does in them."""

from __future__ import annotations

import functools
import os
import sys
import weakref
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import TypeVar

import torch

from oomcast.agent import hooks, patching
from oomcast.agent.guard import evaluation, nested, session, torch_private
from oomcast.agent.guard.context import GuardContext
from oomcast.agent.guard.micro_batch import MicroBatch
from oomcast.agent.guard.session import GuardLog, GuardSession
from oomcast.agent.guard.splitting.rows import BatchRows
from oomcast.agent.guard.state import UnsuitableError
from oomcast.agent.guard.step import StepRunner
from oomcast.agent.guard.techniques import label_smoothing, predictions
from oomcast.agent.hooks.adapter import TrainerAdapter
from oomcast.agent.hooks.interceptors import Interceptor, Layer, StepCall
from oomcast.agent.hooks.rollout_trainers import PPO_MODULES, RolloutTrainer
from oomcast.common import debug
from oomcast.common.catalog.frameworks import UNGUARDED_PACKAGES
from oomcast.common.messages.text import Text, text

T = TypeVar("T")
TrainingStep = Callable[[object], torch.Tensor]  # from a batch to its loss, with its backward pass


@functools.cache
def install() -> None:
    """Intercept every trainer. Only one under `oomcast run` or with a callback is guarded."""
    hooks.intercept(Layer.GUARD, _Guarding())
    label_smoothing.install()
    predictions.install()
    for name in PPO_MODULES:
        patching.when_imported(name)(_stand_aside_for_ppo)


def _stand_aside_for_ppo(module: ModuleType) -> None:
    """Its trainer has a loop of its own, which never calls an interceptor."""

    @patching.wrap(module.PPOTrainer, "train")
    def train(original: Callable[..., T], *args: object, **kwargs: object) -> T:
        if session.installed:
            _say_only_watched(GuardLog(session.installed))
        return original(*args, **kwargs)


def _say_only_watched(log: GuardLog) -> None:
    log.once("aside", text("guard.aside", why=text("guard.aside_rollouts")))


class _Guarding(Interceptor):
    def __init__(self) -> None:
        self._logs: weakref.WeakKeyDictionary[TrainerAdapter, GuardLog]
        self._logs = weakref.WeakKeyDictionary()
        self._trainings: dict[TrainerAdapter, _Training] = {}
        self._evaluations: dict[TrainerAdapter, evaluation.GuardedEvaluation] = {}

    def train(self, proceed: Callable[[], T], trainer: TrainerAdapter) -> T:
        if (found := _session_of(trainer)) is None or trainer in self._trainings:
            return proceed()
        log = self._logs.setdefault(trainer, GuardLog(found))
        self._trainings[trainer] = _Training(trainer, found, log)
        try:
            return proceed()
        finally:
            del self._trainings[trainer]
            log.write_totals()

    def evaluate(self, proceed: Callable[[], T], trainer: TrainerAdapter) -> T:
        if (found := _session_of(trainer)) is None or self._evaluations:
            return proceed()
        log = self._logs.setdefault(trainer, GuardLog(found))
        guarded = self._evaluations[trainer] = evaluation.GuardedEvaluation(trainer, found, log)
        try:
            with predictions.kept_on_host_when_large(guarded.gauge, log):
                return proceed()
        finally:
            del self._evaluations[trainer]
            log.tally()

    def training_step(
        self, proceed: TrainingStep, trainer: TrainerAdapter, step: StepCall
    ) -> torch.Tensor:
        training = self._trainings.get(trainer)
        return training.step(proceed, step) if training else proceed(step.batch)

    def prediction_step(
        self, proceed: Callable[[object], T], trainer: TrainerAdapter, step: StepCall
    ) -> T:
        guarded = self._evaluations.get(trainer)
        return guarded.step(proceed, step) if guarded else proceed(step.batch)


def _session_of(trainer: TrainerAdapter) -> GuardSession | None:
    """The guard's settings for this trainer, or None if it is not to be guarded."""
    # `GuardCallback` is told by its attribute, since importing it would import transformers.
    choices = [getattr(callback, "oomcast_skip_rows", None) for callback in trainer.callbacks]
    has_callback = any(choice is not None for choice in choices)
    found = session.current(skip_rows=any(choices))
    return None if found.watch_only or not (has_callback or session.installed) else found


class _Training:
    """One guarded training run. It hands each micro-batch to a `StepRunner`."""

    def __init__(self, trainer: TrainerAdapter, found: GuardSession, log: GuardLog) -> None:
        self._trainer, self._session, self._log = trainer, found, log
        self._step = 0
        self._model: torch.nn.Module | None = None
        self._runner: StepRunner | None = None  # None where the job cannot be guarded
        self._rollouts = RolloutTrainer.of(trainer.native)
        self._only_watches = self._rollouts is not None and not (
            self._rollouts.update_can_repeat and UNGUARDED_PACKAGES.isdisjoint(sys.modules)
        )
        if self._only_watches:
            _say_only_watched(log)

    def step(self, proceed: TrainingStep, step: StepCall) -> torch.Tensor:
        trainer = self._trainer
        self._log.step = trainer.steps_done + 1
        if self._only_watches:
            return proceed(step.batch)
        if self._rollouts:  # A rollout runs once, unguarded, and the guard takes its update.
            batch, proceed = self._rollouts.prepare_update(step.batch, proceed)
            step = step._replace(batch=batch)
        if step.model is not self._model:
            self._model, self._runner = step.model, self._prepare(step.model, step.batch)
        if self._runner is None:
            return proceed(step.batch)
        if self._step != self._log.step:  # A callback may have ended the last step early.
            self._step = self._log.step
            self._runner.reset()
        micro_batch = MicroBatch(
            step.batch,
            functools.partial(self._run, proceed),
            functools.partial(self._forward, proceed),
            trainer.label_count(step.args, step.kwargs),
            trainer.native,
        )
        loss: torch.Tensor | None = self._runner.micro_batch(
            micro_batch, trainer.is_last_micro_batch
        )
        if loss is None:
            return trainer.loss_of_skipped_batch(self._runner.context.parameters())
        return loss

    def _prepare(self, model: torch.nn.Module, batch: object) -> StepRunner | None:
        """A runner for this model's steps. If there can be none, the user is told why."""
        try:
            if self._trainer.sets_train_mode:
                model.train()
            BatchRows(nested.shallow_copy(batch))  # This raises if it cannot be split into rows.
            context = GuardContext(model, self._session, self._log)
            why = context.ranks.connect(_why_unguardable(self._trainer, context, batch))
            if why is None:
                context.ranks.splits &= self._trainer.accumulates_freely and not self._rollouts
                return StepRunner(context, self._save)
        except Exception as error:  # The job may well fit without us.
            debug.caught("preparing the guard for training", error)
            why = text("guard.aside_fault", error=f"{type(error).__name__}: {error}")
        self._log.once("aside", text("guard.aside", why=why))
        return None

    def _run(
        self, proceed: TrainingStep, batch: object, weight: float, final: bool
    ) -> torch.Tensor:
        """Run the trainer's own step on a part of a batch, with its loss times `weight`."""
        assert self._runner is not None
        ranks = self._runner.context.ranks
        weighted = weight == 1

        def backward(loss: torch.Tensor, own: Callable[[torch.Tensor], object]) -> object:
            nonlocal weighted
            weighted = True
            ranks.backward_begins()
            return own(loss if weight == 1 else loss * weight)

        with self._trainer.hooking_backward(backward, may_update=final):
            loss = proceed(batch)
        if not weighted:  # The step called backward in some way of its own.
            raise UnsuitableError("split")
        return loss if weight == 1 else loss * weight

    def _forward(self, proceed: TrainingStep, batch: object) -> torch.Tensor | None:
        """The loss that the trainer's step would differentiate, if there is exactly one."""
        losses: list[torch.Tensor] = []
        with self._trainer.hooking_backward(lambda loss, _: losses.append(loss)):
            proceed(batch)
        return losses[0] if len(losses) == 1 else None

    def _save(self) -> str | None:
        """Save the state after the last finished step, unless that would replace a checkpoint."""
        path = self._trainer.checkpoint_path
        if self._session.fake or path is None:
            return None
        assert self._runner is not None and self._model is not None
        if self._runner.context.ranks.agree([os.path.exists(path)])[0]:
            self._log.event("saved", text("guard.not_replaced", path=path))
            return None
        try:
            self._trainer.save_checkpoint(self._model)
        except Exception as error:
            debug.caught("saving a checkpoint before the job stops", error)
            self._log.event("fault", text("guard.not_saved", error=str(error)))
            return None
        return path


def _why_unguardable(trainer: TrainerAdapter, context: GuardContext, batch: object) -> Text | None:
    """Why this job's passes can be neither divided nor repeated, if that is so."""
    hooked = not context.ranks.lockstep and any(
        map(torch_private.updates_in_backward, context.parameters())
    )
    reasons = {
        "data_parallel": isinstance(context.model, torch.nn.DataParallel),
        "spread": trainer.shares_rows_between_ranks,
        "updates": hooked or trainer.updates_in_backward,
        "unsloth": not UNGUARDED_PACKAGES.isdisjoint(sys.modules),
        "raw": not (
            isinstance(batch, (Mapping, tuple, list, torch.Tensor)) and nested.tensors(batch)
        ),
    }
    found = (text(f"guard.aside_{name}") for name, holds in reasons.items() if holds)
    return next(found, trainer.why_steps_cannot_repeat)
