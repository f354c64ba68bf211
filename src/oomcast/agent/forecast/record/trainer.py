"""Transformers' Trainer, and all that derive from it. A pass is one `training_step`."""

from __future__ import annotations

import copy
import functools
import time
from collections.abc import Mapping, Sized
from typing import Any, NamedTuple

from oomcast.agent import patching
from oomcast.agent.forecast.record.controller import ReplayController
from oomcast.agent.forecast.record.gpu_batches import describe_on_gpu
from oomcast.agent.forecast.record.no_grad_calls import NoGradCalls
from oomcast.agent.forecast.record.outputs import OutputStubs
from oomcast.agent.forecast.record.prefetch import PrefetchedBatch
from oomcast.agent.forecast.record.scheduler import MicroBatchScheduler
from oomcast.agent.observe.batches import BatchInfo
from oomcast.agent.observe.steps import Listener

SAVE = "_save_checkpoint"
SAVING_SHARE = 0.15  # of the time budget
EXECUTED_ROUTINES = 2  # the first may have one-time work, so the second is the one that repeats


class _Routine(NamedTuple):
    times: int
    stages: range
    result: Any


class Trainers(Listener):
    def __init__(
        self, scheduler: MicroBatchScheduler, calls: NoGradCalls, controller: ReplayController
    ) -> None:
        self._scheduler, self._calls, self._controller = scheduler, calls, controller
        self._recorder = scheduler.recorder
        self._patched: set[type] = set()
        self._loss = OutputStubs()
        self._routines: dict[Any, _Routine] = {}
        self._in_routine = False
        self._saving = 0.0  # seconds
        self._skipped = False

    def install(self) -> None:
        self._recorder.tracker.listeners.append(self)

        @patching.when_imported("transformers.trainer")
        def _(module: Any) -> None:
            patching.wrap(module.Trainer, "__init__")(self._created)
            patching.wrap(module.CallbackHandler, "on_step_end")(self._step_ends)

        @patching.when_imported("transformers.trainer_callback")
        def _(module: Any) -> None:  # an invented loss never improves, and a real one may
            patching.wrap(module.EarlyStoppingCallback, "on_evaluate")(lambda *_, **__: None)

    def training_began(self, trainer: Any) -> None:
        scheduler, state = self._scheduler, trainer.state
        scheduler.restart()
        scheduler.accumulation = trainer.args.gradient_accumulation_steps
        scheduler.total_passes = (
            max(state.max_steps - state.global_step, 1) * scheduler.accumulation
        )
        scheduler.sharded = self._recorder.world > 1 or trainer.is_deepspeed_enabled
        self._routines.clear()
        self._patch(type(trainer))

    def training_ended(self, trainer: Any) -> None:
        self._scheduler.restart()
        self._scheduler.accumulation, self._scheduler.total_passes = 0, None

    def _created(self, original: Any, trainer: Any, *args: Any, **kwargs: Any) -> None:
        original(trainer, *args, **kwargs)
        self._patch(type(trainer))

    def _patch(self, kind: type) -> None:
        """On the class in use, so that what a subclass adds is inside each span."""
        if kind not in self._patched:
            self._patched.add(kind)
            patching.wrap(kind, "training_step")(self._training_step)
            patching.wrap(kind, "prediction_step")(self._prediction_step)
            patching.wrap(kind, "floating_point_ops")(self._count_operations)
            for name in ("evaluation_loop", SAVE):
                patching.wrap(kind, name)(functools.partial(self._routine, name))

    def _training_step(
        self, original: Any, trainer: Any, model: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        scheduler, recorder = self._scheduler, self._recorder
        if recorder.span or not recorder.tracker.in_trainer:
            return original(trainer, model, inputs, *args, **kwargs)
        own, every = self._own(inputs), getattr(trainer.args, "torch_empty_cache_steps", None)
        empties = (every and trainer.state.global_step % every == 0) or None
        stub = self._loss.make_stub([])
        scheduler.can_skip = stub is not None
        span = scheduler.begin(own, trainer.accelerator.sync_gradients, empties)
        self._skipped = span.ran is None
        try:
            if stub and self._skipped:
                loss = stub(span)
            else:
                loss = original(
                    trainer, model, scheduler.substitute(span, own, inputs), *args, **kwargs
                )
                self._loss.add_sample([], loss, span)
        except BaseException:
            recorder.abandon()
            raise
        recorder.end()
        return loss

    def _own(self, inputs: Any) -> BatchInfo:
        """The batch as it left the loader, unless something has changed it since."""
        delivered = self._recorder.tracker.batches[self._scheduler.slot : self._scheduler.slot + 1]
        if delivered and isinstance(delivered[0], PrefetchedBatch) and isinstance(inputs, Mapping):
            fields = delivered[0].signature.fields
            known = [field for field in fields if hasattr(inputs.get(field.name), "shape")]
            if known and all(inputs[field.name].shape == field.shape for field in known):
                return delivered[0]
        with self._recorder.aside():
            return describe_on_gpu(inputs)

    def _prediction_step(self, original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        return self._calls.call(("predict", id(trainer)), original, trainer, args, kwargs)

    def _count_operations(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        """It walks over every parameter, which takes longer than all else in a skipped step."""
        return 0 if self._skipped else original(*args, **kwargs)

    def _routine(self, name: str, original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        """Evaluation and saving are alike each time, so later ones repeat an earlier one."""
        recorder = self._recorder
        if (
            self._in_routine
            or recorder.span
            or not (recorder.tracker.in_trainer and recorder.may_skip)
        ):
            return original(trainer, *args, **kwargs)
        size = (
            len(args[0].dataset)
            if args and isinstance(getattr(args[0], "dataset", 0), Sized)
            else 0
        )
        key = (name, kwargs.get("metric_key_prefix"), kwargs.get("prediction_loss_only"), size)
        known = self._routines.get(key, _Routine(0, range(0), None))
        recorder.close_stage()
        # Callbacks may read what has been saved, so saving goes on for real while it is cheap.
        cheap = self._saving < SAVING_SHARE * recorder.request.time_budget
        if known.times >= EXECUTED_ROUTINES and not (name == SAVE and cheap and _reads(trainer)):
            recorder.schedule.repeat(known.stages, recorder.tracker.steps_done)
            return _fresh(known.result)
        start, self._in_routine = len(recorder.schedule), True
        began = time.monotonic()
        try:
            result = original(trainer, *args, **kwargs)
        finally:
            self._in_routine = False
        self._saving += (time.monotonic() - began) * (name == SAVE)
        recorder.close_stage()
        stages = range(start, len(recorder.schedule))
        self._routines[key] = _Routine(known.times + 1, stages, _fresh(result))
        return result

    def _step_ends(self, original: Any, handler: Any, args: Any, *rest: Any, **kwargs: Any) -> Any:
        """Out of time, training ends as if at its last step, so that what follows is covered."""
        control = original(handler, args, *rest, **kwargs)
        if self._controller.out_of_time() and not control.should_training_stop:
            self._controller.cut_training_short()
            strategy = getattr(args, "eval_strategy", None) or getattr(
                args, "evaluation_strategy", "no"
            )
            control.should_evaluate = (
                strategy != "no" and "evaluation" not in self._recorder.covered
            )
            control.should_save = args.save_strategy != "no"
            control.should_training_stop = True
        return control


def _reads(trainer: Any) -> bool:
    """Whether anything but transformers' own bookkeeping may look at this checkpoint."""
    listeners = [type(callback).on_save for callback in trainer.callback_handler.callbacks]
    own = all(
        f.__module__.startswith("transformers.") for f in (*listeners, type(trainer).save_model)
    )
    last = trainer.state.global_step >= trainer.state.max_steps
    return bool(last or trainer.args.load_best_model_at_end or not own)


def _fresh(result: Any) -> Any:
    """The caller adds to the metrics that it is given."""
    metrics = getattr(result, "metrics", None)
    return result._replace(metrics=copy.copy(metrics)) if metrics is not None else result
