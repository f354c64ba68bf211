"""A Trainer's evaluation: batches are split, and predictions are collected on the host."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import torch

from oomcast.agent import patching
from oomcast.agent.guard import nested
from oomcast.agent.guard.context import GuardContext
from oomcast.agent.guard.micro_batch import BatchBackup, MicroBatch
from oomcast.agent.guard.planning.memory import MemoryGauge
from oomcast.agent.guard.planning.planner import Part
from oomcast.agent.guard.session import GuardLog, GuardSession
from oomcast.agent.guard.splitting import comparison, known_losses
from oomcast.agent.guard.splitting.rows import BatchRows
from oomcast.agent.guard.splitting.validator import SplitPolicy, SplitValidator
from oomcast.agent.guard.state import UnsuitableError, is_out_of_memory, setting
from oomcast.agent.guard.techniques.deferred import Deferred
from oomcast.common.messages.text import text

_CROWDING = 8  # predictions leave the GPU once they hold this fraction of its free memory
_PADDING = -100  # as Trainer joins predictions of different lengths
_active: list[_Evaluation] = []


def under_way() -> bool:
    return bool(_active)


@contextlib.contextmanager
def guarding(trainer: Any, session: GuardSession, log: GuardLog) -> Iterator[None]:
    _active.append(_Evaluation(trainer, session, log))
    try:
        with setting(trainer, "_oomcast_prediction_step", _active[-1].step):
            yield
    finally:
        _active.pop()


def patch(module: Any) -> None:
    # Trainer joins all predictions on the GPU, in a new tensor for each batch.
    if container := getattr(module, "EvalLoopContainer", None):
        patching.wrap(container, "add")(_add)
        patching.wrap(container, "to_cpu_and_numpy")(_collect)


class _Evaluation:
    def __init__(self, trainer: Any, session: GuardSession, log: GuardLog) -> None:
        self._trainer, self._session, self.log = trainer, session, log
        self._part: Part | None = None
        self._context: GuardContext | None = None
        self._prepared = False
        self.gauge = MemoryGauge(trainer.model, session.memory_limit)

    def step(self, original: Any, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if not self._prepared:
            self._prepare(model, inputs)

        def call(batch: Any, *_: Any) -> Any:
            return original(model, batch, *args, **kwargs)

        if self._context is None:
            return call(inputs)
        # The count of labels is a collective, and is that of the whole batch for every part.
        counter = getattr(self._trainer, "_get_num_items_in_batch", None)
        count = counter([inputs], self._trainer.args.device) if counter else None
        micro_batch = MicroBatch(inputs, call, lambda batch: call(batch)[0], count, self._trainer)
        with setting(self._trainer, "_get_num_items_in_batch", lambda *_, **__: count):
            return self._until_done(self._context, micro_batch)

    def _prepare(self, model: Any, inputs: Any) -> None:
        """Leaves no kit where a pass cannot be repeated, or a batch cannot be taken apart."""
        self._prepared = True
        with contextlib.suppress(Exception):
            context = GuardContext(model, self._session, self.log, training=False)
            parallel = context.ranks.lockstep or isinstance(model, torch.nn.DataParallel)
            if not parallel and nested.tensors(BatchRows(BatchBackup(inputs).batch()).batch):
                self._context, self._validator = context, SplitValidator(context)

    def _until_done(self, context: GuardContext, micro_batch: MicroBatch) -> Any:
        kept, snapshot, batch = (
            BatchBackup(micro_batch.batch),
            context.snapshot(micro_batch),
            micro_batch.batch,
        )
        allocated = context.gauge.allocated()
        while True:
            try:
                return self._attempt(context, micro_batch, BatchRows(batch, context.config))
            except Exception as error:
                if not self._strengthen(context, error):
                    raise
            context.gauge.release(allocated)
            snapshot.restore()
            batch = kept.batch()

    def _strengthen(self, context: GuardContext, error: Exception) -> bool:
        part = self._part
        if part is None or context.ranks.loss_uses_collectives:
            return False
        if is_out_of_memory(error):
            context.memory.failed(part.level, part.shape)
            return not part.smallest or part.level != context.techniques.ladder[-1]
        technique = (
            [error.technique] if isinstance(error, UnsuitableError) else part.level.names[-1:]
        )
        for name in technique:
            context.techniques.refuse(name)
        return bool(technique)

    def _attempt(self, context: GuardContext, micro_batch: MicroBatch, rows: BatchRows) -> Any:
        planner, self._part = context.planner(), None
        policy = (
            SplitPolicy() if planner.cheap(rows.shape) else self._policy(context, micro_batch, rows)
        )
        if not policy.weighting:
            return self._pass(context, micro_batch, planner.whole(rows), rows.batch)
        level, length = planner.level((1, rows.shape[1])), rows.shape[1]
        size = next((n for n in range(rows.count, 1, -1) if planner.fits(level, (n, length))), 1)
        groups = [[*range(rows.count)][at : at + size] for at in range(0, rows.count, size)]
        results = []
        for group in groups:
            part = Part(group, level, (len(group), length), size == 1)
            loss, *predictions = self._pass(context, micro_batch, part, rows.take(group))
            # Other ranks gather predictions on the GPU.
            results.append((loss, *_moved(predictions, self._trainer.args.world_size == 1)))
        self.log.used("evaluation", text("guard.evaluation", rows=rows.count, parts=len(groups)))
        return _joined(results, comparison.weights(rows, groups, policy.weighting))

    def _policy(
        self, context: GuardContext, micro_batch: MicroBatch, rows: BatchRows
    ) -> SplitPolicy:
        if rows.count == 1 or not rows.separable or context.ranks.loss_uses_collectives:
            return SplitPolicy()
        if any(name in self._trainer.label_names for name, _ in rows.leaves):
            policy = self._validator.recognised(micro_batch, rows)
            return SplitPolicy() if context.ranks.loss_uses_collectives else policy
        alone = self._trainer.args.world_size == 1 and not self._trainer.can_return_loss
        stock = type(self._trainer).prediction_step.__module__.startswith("transformers.")
        independent = alone and stock and known_losses.rows_are_independent(context.model)
        return SplitPolicy("rows" if independent else None)

    def _pass(self, context: GuardContext, micro_batch: MicroBatch, part: Part, batch: Any) -> Any:
        self._part = part
        applied = context.techniques.applied(part.level, batch, context.gauge.room())
        with context.ranks.during_pass(False), applied, context.measuring(part):
            return micro_batch.run(batch, 1.0, True)


def _joined(results: list[tuple[Any, ...]], weights: list[float]) -> tuple[Any, ...]:
    losses, *columns = zip(*results, strict=True)
    weighted = [loss * w for loss, w in zip(losses, weights, strict=True) if w and loss is not None]
    joined = [None if column[0] is None else _concatenated(column) for column in columns]
    return sum(weighted) if weighted else None, *joined


def _concatenated(pieces: Any) -> Any:
    """By halves, so that each piece is copied a few times and not once for every later one."""
    if len(pieces) == 1:
        return pieces[0]
    join, half = sys.modules["transformers.trainer_pt_utils"].nested_concat, len(pieces) // 2
    return join(_concatenated(pieces[:half]), _concatenated(pieces[half:]), _PADDING)


def _moved(value: Any, to_host: bool) -> Any:
    def move(item: Any) -> Any:
        if isinstance(item, list):
            return [_moved(element, to_host) for element in item]
        item = item.cpu() if to_host and torch.is_tensor(item) else item
        return item.dense() if isinstance(item, Deferred) else item

    return nested.rebuild(value, [move(item) for _, item in nested.leaves(value)])


def _add(original: Any, container: Any, tensors: Any) -> Any:
    if not _active:
        return original(container, tensors)
    evaluation, pieces = _active[-1], vars(container).get("_on_host")
    size = nested.size_in_bytes((container.tensors, tensors))
    if pieces is None and _CROWDING * size < evaluation.gauge.room():
        return original(container, _moved(tensors, False))
    if pieces is None:
        held = [] if container.tensors is None else _moved(container.tensors, True)
        whole = container.do_nested_concat and container.tensors is not None
        pieces = container._on_host = [held] if whole else held
        container.tensors = None
        evaluation.log.used("host", text("guard.host"))
    return pieces.append(_moved(tensors, True))


def _collect(original: Any, container: Any) -> Any:
    if pieces := vars(container).pop("_on_host", None):
        container.tensors = _concatenated(pieces) if container.do_nested_concat else pieces
    del pieces
    return original(container)
