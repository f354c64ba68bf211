"""Finds what would make a usually harmless fix change this job's training.

Gradient accumulation keeps the gradient only if the loss is a sum over rows, divided by the count
of labels in the whole step. SDPA keeps it only if attention is a plain softmax. Each exception that
is seen goes into the capture as a `Trait`, and frontend/fixes/differences.py judges the fixes.
"""

from __future__ import annotations

import contextlib
import dis
import inspect
from collections.abc import Callable, Iterable, Iterator
from types import ModuleType

import torch

from oomcast.agent import hooks, patching
from oomcast.agent.forecast.record import loss_graph
from oomcast.agent.forecast.record.owners import models
from oomcast.agent.guard.splitting import independence
from oomcast.agent.guard.state import batch_statistics
from oomcast.agent.hooks.adapter import TrainerAdapter
from oomcast.agent.hooks.interceptors import Interceptor, Layer, StepCall
from oomcast.agent.observe.batches import BatchInfo
from oomcast.agent.observe.setup import FUSED_LOSSES
from oomcast.agent.observe.steps import Listener, tracker
from oomcast.common.capture.advice import Trait
from oomcast.common.capture.file import Writer
from oomcast.common.catalog.frameworks import PACKAGED_FRAMEWORKS
from oomcast.common.terms import TraitId

COUNT = "num_items_in_batch"
_LIBRARIES = ("transformers.", *(f"{framework.package}." for framework in PACKAGED_FRAMEWORKS))


def install(writer: Writer) -> None:
    recorder = TraitRecorder(writer)
    tracker().listeners.append(_AfterFirstStep(recorder))
    hooks.intercept(Layer.TRAITS, recorder)

    @patching.when_imported("transformers.loss.loss_utils")
    def _(module: ModuleType) -> None:
        patching.wrap(module, "fixed_cross_entropy", optional=True)(_cross_entropy)


def _cross_entropy(original: Callable[..., object], *args: object, **kwargs: object) -> object:
    loss = original(*args, **kwargs)
    if (args[2] if len(args) > 2 else kwargs.get(COUNT)) is not None:
        loss_graph.mark(loss)
    return loss


class TraitRecorder(Interceptor):
    """Looks at each micro-batch that is executed, since a loss may gain a term late in a run."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._written: set[TraitId] = set()
        self._rows_judged_at = -1  # That walks the whole model, so once a step will do.

    def training_began(self, trainer: TrainerAdapter) -> None:
        self._rows_judged_at = -1

    def record(self, traits: Iterable[TraitId]) -> None:
        new = [trait for trait in dict.fromkeys(traits) if trait not in self._written]
        if new:
            self._written.update(new)
            self._writer.write(*map(Trait, new))

    def training_step(
        self, proceed: Callable[[object], torch.Tensor], trainer: TrainerAdapter, step: StepCall
    ) -> torch.Tensor:
        count = trainer.label_count(step.args, step.kwargs)
        stock: list[bool] = []  # for each backward pass, whether its loss was the stock one

        def backward(loss: torch.Tensor, run: Callable[[torch.Tensor], object]) -> object:
            stock.append(loss_graph.is_marked(loss, trainer.loss_factors))
            return run(loss)

        with _marking_fused_losses(trainer.bare_model), trainer.hooking_backward(backward):
            result = proceed(step.batch)
        self.record(_loss_traits(trainer, count, stock == [True]))
        if self._rows_judged_at != trainer.steps_done:
            self._rows_judged_at = trainer.steps_done
            self.record(_row_traits(trainer.bare_model))
        return result


class _AfterFirstStep(Listener):
    """Looks at the job's models once they have run, whether or not there is a trainer."""

    def __init__(self, recorder: TraitRecorder) -> None:
        self._recorder = recorder
        self._seen = 0

    def step_ended(self, step: int, batches: list[BatchInfo]) -> None:
        if models.count() != self._seen:
            self._seen = models.count()
            for model in models.known():
                self._recorder.record(attention_traits(model))
                self._recorder.record(["batch_norm"] if batch_statistics(model) else [])


def _marking_fused_losses(model: torch.nn.Module) -> contextlib.ExitStack:
    """Mark the loss of each model whose `forward` a library has replaced by one with a fused loss.

    Such a loss never reaches transformers' cross-entropy, and takes the count by the same rule.
    """

    def mark(module: object, args: object, kwargs: dict[str, object], output: object) -> None:
        if kwargs.get(COUNT) is not None:
            loss_graph.mark(getattr(output, "loss", None))

    stack = contextlib.ExitStack()
    for module in model.modules():
        if "lm_head" not in module._modules:
            continue
        forward = inspect.unwrap(vars(module).get("forward", type(module).forward))
        if (getattr(forward, "__module__", None) or "").startswith((*FUSED_LOSSES, "trl.")):
            stack.enter_context(module.register_forward_hook(mark, with_kwargs=True))
    return stack


def _loss_traits(trainer: TrainerAdapter, count: object, is_stock: bool) -> Iterator[TraitId]:
    """Yield what sets a micro-batch's loss apart from its share of the whole step's."""
    has_router = independence.has_router_loss(trainer.bare_model)
    if has_router:
        yield "router_loss"
    if is_stock:
        if not trainer.counts_labels_across_gpus:
            yield "count_per_gpu"
        return
    function = inspect.unwrap(trainer.loss_function)
    is_own = not (getattr(function, "__module__", None) or "").startswith(_LIBRARIES)
    if not trainer.averages_micro_batches(count):
        if is_own and not _may_read_count(function):
            yield "ignores_count"
        elif not has_router:
            yield "summed_loss"
    elif not has_router:
        yield "own_loss" if is_own else "mean_loss"


def _may_read_count(function: Callable[..., object]) -> bool:
    """Whether a loss function's bytecode loads its count of labels, or arguments that hold it."""
    code = getattr(function, "__code__", None)
    if code is None:
        return True
    arguments = inspect.getargs(code)
    names = {COUNT, arguments.varargs, arguments.varkw} - {None}
    loads = (
        i.argval for i in dis.get_instructions(code) if "LOAD_" in i.opname and i.arg is not None
    )
    loaded = {n for v in loads for n in (v if isinstance(v, tuple) else (v,)) if isinstance(n, str)}
    return bool(names & loaded)


def _row_traits(model: torch.nn.Module) -> Iterator[TraitId]:
    """Yield the ways in which a row's output may depend on the others in its micro-batch."""
    if batch_statistics(model):
        yield "batch_norm"
    elif not independence.rows_are_independent(model):
        yield "own_layers"
    has_neftune = any(vars(module).get("neftune_noise_alpha") for module in model.modules())
    if has_neftune or independence.depends_on_width(model):
        yield "padded_length"


def attention_traits(model: torch.nn.Module) -> Iterator[TraitId]:
    """Yield what a model's attention layers do that SDPA may leave out."""
    for module in model.modules():
        kind = type(module)
        if "Attention" not in kind.__name__:
            continue
        caps = (value for name, value in vars(module).items() if "softcap" in name.replace("_", ""))
        if any(caps):
            yield "soft_capping"
        if getattr(module, "sinks", None) is not None:
            yield "attention_sinks"
        if not kind.__module__.startswith(("torch.", *_LIBRARIES)):
            yield "own_attention"
