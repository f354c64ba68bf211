"""Forecasts a job that has a trainer. One micro-batch is one call of its training step."""

from __future__ import annotations

import copy
import time
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple, TypeVar, cast

import torch

from oomcast.agent import hooks, patching, pytree
from oomcast.agent.forecast.data.gpu_batches import describe_on_gpu
from oomcast.agent.forecast.data.prefetch import PrefetchedBatch
from oomcast.agent.forecast.record.controller import ReplayController
from oomcast.agent.forecast.record.no_grad_calls import NoGradCalls
from oomcast.agent.forecast.record.outputs import OutputStubs
from oomcast.agent.forecast.record.own_loss import OwnLoss
from oomcast.agent.forecast.record.scheduler import MicroBatchScheduler
from oomcast.agent.forecast.rollouts.prompts import with_own_rows
from oomcast.agent.forecast.rollouts.rollouts import Rollouts
from oomcast.agent.forecast.verify.outline import Outline
from oomcast.agent.hooks.adapter import TrainerAdapter
from oomcast.agent.hooks.interceptors import Interceptor, Layer, Routine, StepCall
from oomcast.agent.hooks.rollout_trainers import PPO_MODULES, RolloutTrainer
from oomcast.agent.observe.batches import BatchInfo
from oomcast.agent.observe.loaders import as_it_is
from oomcast.agent.virtual_gpu import torch_private
from oomcast.agent.virtual_gpu.timing import host
from oomcast.common import debug

T = TypeVar("T")
SAVING_SHARE = 0.15  # of the time budget, that checkpoints which something reads may take
EXECUTED_ROUTINES = 2  # The first may do one-time work, so the second is the one that is repeated.


class _RecordedRoutine(NamedTuple):
    times: int  # that it has been executed
    stages: range  # of the schedule, in its last execution
    result: Any
    round: int = 0  # of checks, at that time


class TrainerForecast(Interceptor):
    """Executes or skips each of a trainer's micro-batches, evaluations and checkpoints."""

    def __init__(
        self, scheduler: MicroBatchScheduler, calls: NoGradCalls, controller: ReplayController
    ) -> None:
        self._scheduler, self._calls, self._controller = scheduler, calls, controller
        self._recorder = scheduler.recorder
        self._loss, self._own_loss = OutputStubs(), OwnLoss(scheduler.recorder, scheduler.verifier)
        self._routines: dict[Routine, _RecordedRoutine] = {}
        self._in_routine = False
        self._saving_seconds = 0.0
        self._skipped = False  # the last micro-batch was not executed

    def install(self) -> None:
        hooks.intercept(Layer.FORECAST, self)
        self._own_loss.install()
        self._recorder.on_relearn.append(self._routines.clear)

        for name in PPO_MODULES:

            @patching.when_imported(name)
            def _(module: ModuleType) -> None:
                patching.wrap(module.PPOTrainer, "train")(self._with_rollouts)

        # An invented loss never improves, and a real one may. So nothing stops early on it.
        @patching.when_imported("transformers.trainer_callback")
        def _(module: ModuleType) -> None:
            patching.wrap(module.EarlyStoppingCallback, "on_evaluate")(lambda *_, **__: None)

    def training_began(self, trainer: TrainerAdapter) -> None:
        steps = max(trainer.total_steps - trainer.steps_done, 1) if trainer.total_steps else None
        self._scheduler.start_training(trainer.accumulation, steps, trainer.uses_deepspeed)
        if found := RolloutTrainer.of(trainer.native):
            self._follow(Rollouts(found))

    def _follow(self, rollouts: Rollouts | None) -> None:
        """Begin or cease to take the loaders' batches for prompts."""
        self._recorder.rollouts = rollouts
        self._recorder.tracker.loaders.prepare = rollouts.prompts.prepare if rollouts else as_it_is
        self._scheduler.uses_batch = rollouts.trainer.generates_in if rollouts else lambda _: True

    def training_ended(self, trainer: TrainerAdapter) -> None:
        self._scheduler.start_training()  # Any further training is a loop written by hand.
        self._follow(None)

    def training_step(
        self, proceed: Callable[[object], torch.Tensor], trainer: TrainerAdapter, step: StepCall
    ) -> torch.Tensor:
        recorder = self._recorder
        if recorder.span or not recorder.tracker.in_trainer:
            return proceed(step.batch)
        self._own_loss.review(trainer)
        if recorder.rollouts:
            return self._rollout_step(proceed, trainer, step, recorder.rollouts)
        return self._step(proceed, trainer, step, self._describe(step.batch))

    def _rollout_step(
        self,
        proceed: Callable[[object], torch.Tensor],
        trainer: TrainerAdapter,
        step: StepCall,
        rollouts: Rollouts,
    ) -> torch.Tensor:
        """Execute or skip a micro-batch that makes a rollout, or that reuses the last one."""
        generates = rollouts.trainer.generates_in(0)
        batch, own = rollouts.prompts.prepare(step.batch)
        if (delivered := self._delivered()) and delivered.signature == own.signature:
            own = delivered

        def execute(chosen: object) -> torch.Tensor:
            assert self._recorder.span is not None and self._recorder.span.ran is not None
            if generates:
                rollouts.kept = self._recorder.span.ran
                rollouts.begins(rollouts.kept)
            return proceed(with_own_rows(chosen))

        self._recorder.covered.add("generation")
        kept = None if generates else rollouts.kept
        loss = self._step(execute, trainer, step._replace(batch=batch), own, kept)
        if self._skipped:
            rollouts.trainer.count_skipped()
        return loss

    def _step(
        self,
        proceed: Callable[[object], torch.Tensor],
        trainer: TrainerAdapter,
        step: StepCall,
        own: BatchInfo,
        kept: BatchInfo | None = None,
    ) -> torch.Tensor:
        scheduler, recorder, stub = self._scheduler, self._recorder, self._loss.make_stub([])
        if stub is None:
            scheduler.forbid_skipping("the training step's result cannot be made up")
        elif recorder.rollouts and not recorder.rollouts.prompts.are_measured:
            scheduler.forbid_skipping("the length of its prompts is not known")
        else:
            scheduler.allow_skipping()
        span = scheduler.begin(own, trainer.is_last_micro_batch, trainer.step_variant, kept)
        self._skipped = span.ran is None
        span.outline = Outline() if self._own_loss.runs else None
        try:
            if stub and self._skipped:
                outlined = self._own_loss.run_skipped(span, lambda: proceed(step.batch))
                loss = cast(torch.Tensor, stub(span)) if outlined is None else outlined
                if trainer.shows_gradients:
                    scheduler.lend_gradients()
            else:
                if trainer.sets_train_mode:
                    host.trainer_walks(step.model, begins_step=scheduler.slot == 1)
                with self._own_loss.counters.watching("step", trainer.native, step.model):
                    loss = proceed(scheduler.substitute(span, own, step.batch))
                self._loss.add_sample([], loss, span)
        except BaseException:
            recorder.abandon()
            raise
        recorder.end()
        return loss

    def _describe(self, batch: object) -> BatchInfo:
        """The batch as it left the loader, unless something has changed it since."""
        if (delivered := self._delivered()) and _is_as_loaded(batch, delivered.batch):
            return delivered
        with self._recorder.aside():
            return describe_on_gpu(batch)

    def _delivered(self) -> PrefetchedBatch | None:
        """The batch that the loader gave for the micro-batch that is about to begin."""
        slot = self._scheduler.slot
        delivered = next(iter(self._recorder.tracker.batches[slot : slot + 1]), None)
        return delivered if isinstance(delivered, PrefetchedBatch) else None

    def evaluate(self, proceed: Callable[[], T], trainer: TrainerAdapter) -> T:
        """Follow the rollouts of an evaluation that comes before or after the training."""
        return self._with_rollouts(lambda _: proceed(), trainer.native)

    def _with_rollouts(
        self, method: Callable[..., T], trainer: object, /, *args: object, **kwargs: object
    ) -> T:
        """Call a trainer's method, and follow its rollouts if they are not yet followed."""
        found = None if self._recorder.rollouts else RolloutTrainer.of(trainer)
        if found is None:
            return method(trainer, *args, **kwargs)
        self._follow(Rollouts(found))
        try:
            return method(trainer, *args, **kwargs)
        finally:
            self._follow(None)

    def prediction_step(
        self, proceed: Callable[[object], T], trainer: TrainerAdapter, step: StepCall
    ) -> T:
        batch, own = step.batch, None
        if rollouts := self._recorder.rollouts:
            batch, own = rollouts.prompts.prepare(batch)
            batch = with_own_rows(batch)
            rollouts.begins(own)
        name, arguments = ("predict", id(trainer)), (step.model, batch, *step.args)
        return self._calls.call(name, lambda *_, **__: proceed(batch), arguments, step.kwargs, own)

    def count_flops(self, proceed: Callable[[], int], trainer: TrainerAdapter) -> int:
        """Count the FLOPs of the first micro-batch alone, since that walks every parameter."""
        return 0 if self._recorder.may_skip and self._scheduler.micro_batches > 1 else proceed()

    def routine(self, proceed: Callable[[], T], trainer: TrainerAdapter, routine: Routine) -> T:
        """Execute the first evaluations and checkpoints, and reuse their records for the rest."""
        recorder = self._recorder
        repeatable = recorder.tracker.in_trainer and recorder.may_skip
        if self._in_routine or recorder.span or not repeatable:
            return proceed()
        known = self._routines.get(routine, _RecordedRoutine(0, range(0), None))
        recorder.close_stage()
        checks, regime = self._scheduler.verifier.checks, recorder.regime
        if known.times >= EXECUTED_ROUTINES and not self._must_execute(trainer, routine, known):
            if routine.kind == "evaluation":
                checks.last_repeat = recorder.position
            recorder.schedule.repeat(known.stages, recorder.tracker.steps_done)
            return cast(T, _with_fresh_metrics(known.result))
        debug.log("schedule", f"after step {trainer.steps_done}: executing the {routine.kind}")
        start, began = len(recorder.schedule), time.monotonic()
        self._in_routine = True
        try:
            result = proceed()
        finally:
            self._in_routine = False
        if routine.kind == "checkpoint":
            self._saving_seconds += time.monotonic() - began
        recorder.close_stage()
        stages = range(start, len(recorder.schedule))
        kept = _with_fresh_metrics(result)
        if regime == recorder.regime:
            self._routines[routine] = _RecordedRoutine(known.times + 1, stages, kept, checks.round)
        return result

    def _must_execute(
        self, trainer: TrainerAdapter, routine: Routine, known: _RecordedRoutine
    ) -> bool:
        """Whether an evaluation is due for a check, or a checkpoint may be read and is cheap."""
        if routine.kind == "evaluation":
            return known.round < self._scheduler.verifier.checks.insisted_round
        cheap = self._saving_seconds < SAVING_SHARE * self._recorder.request.time_budget
        return cheap and trainer.checkpoint_is_read

    def step_end(self, proceed: Callable[[], None], trainer: TrainerAdapter) -> None:
        """End training after this step if the time budget is used up.

        It ends as it would at its last step, so that the evaluation and saving after it are
        forecast.
        """
        proceed()
        if self._controller.out_of_time() and not trainer.is_stopping:
            self._controller.cut_training_short()
            trainer.stop_early(evaluate="evaluation" not in self._recorder.covered)


def _is_as_loaded(batch: object, loaded: object) -> bool:
    """Whether each of a batch's tensors left the loader with the shape and dtype that it has."""
    with torch_private.without_function_mode():
        now, then = _layouts(batch), _layouts(loaded)
    return bool(now) and now.items() <= then.items()


def _layouts(batch: object) -> dict[pytree.Path, tuple[torch.Size, torch.dtype]]:
    leaves = pytree.leaves(batch)
    return {path: (leaf.shape, leaf.dtype) for path, leaf in leaves if torch.is_tensor(leaf)}


def _with_fresh_metrics(result: Any) -> object:
    """A copy of an evaluation's result, because the caller adds to the metrics that it is given."""
    metrics = getattr(result, "metrics", None)
    return result._replace(metrics=copy.copy(metrics)) if metrics is not None else result
