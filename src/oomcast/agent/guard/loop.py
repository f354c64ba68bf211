"""The guard for a training loop of one's own."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from oomcast.agent import language
from oomcast.agent.guard import nested, session, torch_private
from oomcast.agent.guard.context import GuardContext
from oomcast.agent.guard.micro_batch import MicroBatch
from oomcast.agent.guard.session import GuardLog
from oomcast.agent.guard.step import StepRunner
from oomcast.common.errors import InputError
from oomcast.common.messages.text import text


class Guard:
    """Runs the forward and backward passes of each optimizer step so that they fit.

        guard = Guard(model)
        for batch in loader:
            loss = guard.backward(lambda batch: model(**batch).loss, batch)
            optimizer.step()
            optimizer.zero_grad()

    `model` is the module that the loop calls, with its DDP or FSDP wrapper. `backward` replaces
    `loss.backward()`, as `accelerator.backward` does. With `skip_rows`, a row that fits by no
    means is left out and logged. `save` is called before the job stops for lack of memory, and
    may return where it saved.
    """

    def __init__(
        self,
        model: Any,
        *,
        backward: Callable[[Any], object] | None = None,
        save: Callable[[], str | None] = lambda: None,
        skip_rows: bool = False,
    ) -> None:
        if not isinstance(model, torch.nn.Module):
            raise language.translated(
                InputError(text("guard.not_a_model", kind=type(model).__name__))
            )
        if any(kind.__name__ in ("DeepSpeedEngine", "DataParallel") for kind in type(model).mro()):
            raise language.translated(InputError(text("guard.wrapper", kind=type(model).__name__)))
        self._model, self._save = model, save
        self._backward = backward or (lambda loss: loss.backward())
        self._session = session.current(skip_rows)
        self._log = GuardLog(self._session)

    @property
    def counts(self) -> dict[str, int]:
        """In how many steps each means was used, and how often a step was redone."""
        return dict(self._log.counts)

    @functools.cached_property
    def _runner(self) -> StepRunner | None:
        if self._session.watch_only:
            return None
        context = GuardContext(self._model, self._session, self._log)
        if not context.ranks.lockstep and any(
            map(torch_private.updates_in_backward, context.parameters())
        ):
            self._log.once("aside", text("guard.aside", why=text("guard.aside_updates")))
            return None
        return StepRunner(context, self._save)

    def backward(self, loss_of: Callable[[Any], Any], *batches: Any) -> Any:
        """Adds the gradient of the mean of `loss_of(batch)` over `batches`, and returns that mean.

        A batch is a tensor, or a dict, tuple or list of them, with its rows along the first
        dimension. `loss_of` may be called on some of a batch's rows, and more than once.
        """
        if not batches or not all(map(nested.tensors, batches)):
            raise language.translated(InputError(text("guard.no_batch")))
        runner, losses = self._runner, []

        def run(batch: Any, weight: float, final: bool) -> Any:
            loss = loss_of(batch)
            if not torch.is_tensor(loss) or loss.numel() != 1:
                raise language.translated(
                    InputError(text("guard.not_a_loss", kind=type(loss).__name__))
                )
            loss = loss * (weight / len(batches))
            if runner:
                runner.context.ranks.backward_begins()
            self._backward(loss)
            return loss.detach()

        if runner is None:
            return sum(run(batch, 1.0, True) for batch in batches)
        with _earlier_gradients_aside(runner.context):
            for place, batch in enumerate(batches, -len(batches)):
                micro_batch = MicroBatch(batch, run, loss_of, place=place)
                losses.append(runner.micro_batch(micro_batch, last=place == -1))
        return sum((loss for loss in losses if loss is not None), torch.zeros(()))


@contextlib.contextmanager
def _earlier_gradients_aside(context: GuardContext) -> Iterator[None]:
    """A redo discards gradients, and must not lose those that the loop has not yet applied."""
    earlier = []
    for parameter in context.parameters() if context.ranks.redoes else ():
        if (gradient := parameter.grad) is not None:
            shared = torch_private.base(gradient) is not gradient  # with DDP's bucket
            earlier.append((parameter, gradient.clone() if shared else gradient))
            parameter.grad = None
    try:
        yield
    finally:
        for parameter, gradient in earlier:
            parameter.grad = gradient if parameter.grad is None else parameter.grad.add_(gradient)
