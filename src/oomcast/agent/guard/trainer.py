"""Puts the guard round a transformers Trainer's steps, whatever a subclass does in them."""

from __future__ import annotations

import functools
import inspect
import os
import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch.nn import functional

from oomcast.agent import patching
from oomcast.agent.guard import evaluation, nested, session, torch_private
from oomcast.agent.guard.context import GuardContext
from oomcast.agent.guard.micro_batch import BatchBackup, MicroBatch
from oomcast.agent.guard.session import GuardLog, GuardSession
from oomcast.agent.guard.splitting.rows import BatchRows
from oomcast.agent.guard.state import UnsuitableError, setting
from oomcast.agent.guard.step import StepRunner
from oomcast.agent.guard.techniques.logits import LazyLogits
from oomcast.common.messages.text import Text, text

_logs: weakref.WeakKeyDictionary[Any, GuardLog] = weakref.WeakKeyDictionary()


def patch(module: Any) -> None:
    """`module` is transformers.trainer. Only a trainer that has a session is affected."""
    if getattr(module.Trainer, "_oomcast_guarded", False):
        return
    patching.replace(module.Trainer, "_oomcast_guarded", True, create=True)
    patching.wrap(module.Trainer, "__init__")(_create)
    patching.wrap(module.Trainer, "train")(_train)
    for name in ("evaluate", "predict"):
        patching.wrap(module.Trainer, name)(_evaluate)
    # The smoother takes the log-softmax of all logits, where a cross-entropy would do.
    patching.wrap(module.LabelSmoother, "__call__")(_smooth)
    evaluation.patch(module)


def _create(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> None:
    _patch_steps(type(trainer))  # first, so that a forecast's wrappers go round the guard's
    original(trainer, *args, **kwargs)


def _patch_steps(kind: type) -> None:
    """On the class in use, so that what a subclass adds to a step is inside each pass."""

    def step(name: str, original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        guarded = vars(trainer).get(f"_oomcast_{name}") if type(trainer) is kind else None
        own = functools.partial(original, trainer)
        return guarded(own, *args, **kwargs) if guarded else own(*args, **kwargs)

    if "_oomcast_steps" not in vars(kind):
        patching.replace(kind, "_oomcast_steps", True, create=True)
        for name in ("training_step", "prediction_step"):
            patching.wrap(kind, name)(functools.partial(step, name))


def _session_of(trainer: Any) -> GuardSession | None:
    asked = [c for c in trainer.callback_handler.callbacks if hasattr(c, "oomcast_skip_rows")]
    found = session.current(any(callback.oomcast_skip_rows for callback in asked))
    if found.watch_only or not (asked or session.installed):
        return None
    _patch_steps(type(trainer))  # if it was made before its callback
    return found


def _train(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    if (found := _session_of(trainer)) is None:
        return original(trainer, *args, **kwargs)
    log = _logs.setdefault(trainer, GuardLog(found))
    try:
        with setting(trainer, "_oomcast_training_step", _Training(trainer, found, log).step):
            return original(trainer, *args, **kwargs)
    finally:
        log.write_totals()


def _evaluate(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    found = _session_of(trainer)
    if found is None or evaluation.under_way():
        return original(trainer, *args, **kwargs)
    log = _logs.setdefault(trainer, GuardLog(found))
    try:
        with evaluation.guarding(trainer, found, log):
            return original(trainer, *args, **kwargs)
    finally:
        log.tally()


class _Training:
    def __init__(self, trainer: Any, found: GuardSession, log: GuardLog) -> None:
        self._trainer, self._session, self._log = trainer, found, log
        self._step = 0
        self._model: Any = None
        self._runner: StepRunner | None = None

    def step(self, original: Any, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        trainer = self._trainer
        self._log.step = trainer.state.global_step + 1
        if model is not self._model:
            self._model, self._runner = model, self._prepare(model, inputs)
        if self._runner is None:
            return original(model, inputs, *args, **kwargs)

        if self._step != self._log.step:  # a callback may have ended the last one early
            self._step = self._log.step
            self._runner.reset()

        def call(batch: Any) -> Any:
            return original(model, batch, *args, **kwargs)

        constant = args[0] if args else kwargs.get("num_items_in_batch")
        run, forward = functools.partial(self._run, call), functools.partial(self._forward, call)
        micro_batch = MicroBatch(inputs, run, forward, constant, trainer)
        loss = self._runner.micro_batch(micro_batch, trainer.accelerator.sync_gradients)
        return self._nothing(self._runner.context) if loss is None else loss

    def _nothing(self, context: GuardContext) -> Any:
        """The loss of a batch that was skipped. A loss scaler refuses a step with no gradient."""
        zero, scaler = (
            torch.zeros((), device=self._trainer.args.device),
            self._trainer.accelerator.scaler,
        )
        if scaler is not None and all(weight.grad is None for weight in context.parameters()):
            smallest = min(context.parameters(), key=torch.numel)
            smallest.grad = torch.zeros_like(smallest)
            scaler.scale(zero)
        return zero

    def _prepare(self, model: Any, inputs: Any) -> StepRunner | None:
        try:
            model.train()
            BatchRows(BatchBackup(inputs).batch())  # some batches cannot be taken apart
            context = GuardContext(model, self._session, self._log)
            if (why := _unguardable(self._trainer, context, inputs)) is None:
                context.ranks.splits &= _accumulates_freely(self._trainer.accelerator)
                return StepRunner(context, self._save)
        except Exception as error:  # the job may well fit without us
            why = text("guard.aside_fault", error=f"{type(error).__name__}: {error}")
        self._log.once("aside", text("guard.aside", why=why))
        return None

    def _run(self, call: Any, batch: Any, weight: float, final: bool) -> Any:
        assert self._runner is not None
        accelerator, ranks = self._trainer.accelerator, self._runner.context.ranks
        original, weighted = accelerator.backward, weight == 1

        def backward(loss: Any, **kwargs: Any) -> Any:
            nonlocal weighted
            weighted = True
            ranks.backward_begins()
            return original(loss if weight == 1 else loss * weight, **kwargs)

        # With this flag set, accelerate's backward also steps DeepSpeed's optimizer.
        state, syncing = accelerator.gradient_state, accelerator.sync_gradients
        state._set_sync_gradients(syncing and final)
        try:
            with setting(accelerator, "backward", backward):
                loss = call(batch)
        finally:
            state._set_sync_gradients(syncing)
        if not weighted:
            raise UnsuitableError("split")
        return loss if weight == 1 else loss * weight

    def _forward(self, call: Any, batch: Any) -> Any:
        losses: list[Any] = []
        with setting(self._trainer.accelerator, "backward", lambda loss, **_: losses.append(loss)):
            call(batch)
        return losses[0] if len(losses) == 1 else None

    def _save(self) -> str | None:
        """The state after the last finished step. No other checkpoint is replaced or removed."""
        trainer, args = self._trainer, self._trainer.args
        path = os.path.join(args.output_dir, f"checkpoint-{trainer.state.global_step}")
        if self._session.fake or not trainer.state.global_step or trainer.hp_search_backend:
            return None
        assert self._runner is not None
        if self._runner.context.ranks.agree([os.path.exists(path)])[0]:
            self._log.event("saved", text("guard.not_replaced", path=path))
            return None
        try:
            with setting(args, "save_total_limit", None), setting(args, "push_to_hub", False):
                trainer._save_checkpoint(self._model, None)
        except Exception as error:
            self._log.event("fault", text("guard.not_saved", error=str(error)))
            return None
        return str(path)


def _accumulates_freely(accelerator: Any) -> bool:
    """Whether DeepSpeed, if it is in use, takes any number of backward passes in one step."""
    if (wrapper := getattr(accelerator, "deepspeed_engine_wrapped", None)) is None:
        return True
    if "sync_gradients" not in inspect.signature(wrapper.backward).parameters:
        return False  # older accelerate leaves it to count them
    # Older ZeRO 2 adds up offloaded gradients only if its config says that it accumulates.
    optimizer = wrapper.engine.optimizer
    copying = getattr(type(optimizer), "copy_grads_in_partition", None)
    asks = copying is not None and "gradient_accumulation_steps" in copying.__code__.co_names
    return not (asks and optimizer.cpu_offload and optimizer.gradient_accumulation_steps == 1)


def _unguardable(trainer: Any, context: GuardContext, inputs: Any) -> Text | None:
    """Why this job's passes can be neither divided nor repeated, if that is so."""
    spread = getattr(trainer.accelerator, "parallelism_config", None)
    hooked = not context.ranks.lockstep and any(
        map(torch_private.updates_in_backward, context.parameters())
    )
    reasons = {
        "data_parallel": isinstance(context.model, torch.nn.DataParallel),
        "spread": getattr(spread, "non_data_parallel_size", 1) > 1,
        "updates": hooked or "lomo" in str(trainer.args.optim).lower(),
        "raw": not isinstance(inputs, (Mapping, tuple, list)) or not nested.tensors(inputs),
    }
    return next((text(f"guard.aside_{name}") for name, holds in reasons.items() if holds), None)


def _smooth(original: Any, smoother: Any, outputs: Any, labels: Any, *args: Any, **kw: Any) -> Any:
    logits = outputs["logits"] if isinstance(outputs, dict) else outputs[0]
    options = dict(zip(("shift_labels", "num_items_in_batch"), args, strict=False), **kw)
    shift, count = options.pop("shift_labels", False), options.pop("num_items_in_batch", None)
    lazy = isinstance(logits, LazyLogits) and not logits.made
    if not lazy or options or labels.shape != logits.shape[:-1]:
        return original(smoother, outputs, labels, *args, **kw)
    if shift:
        logits, labels = logits[..., :-1, :], labels[..., 1:]
    loss = functional.cross_entropy(
        logits.float().reshape(-1, logits.shape[-1]),
        labels.reshape(-1).to(logits.device),
        ignore_index=smoother.ignore_index,
        label_smoothing=smoother.epsilon,
        reduction="mean" if count is None else "sum",
    )
    if count is None:
        return loss
    return loss / (count.to(loss.device) if torch.is_tensor(count) else count)
