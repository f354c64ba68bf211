"""Recognises a loss that is known to be a sum over rows, by watching it being computed.

It reads no value of the model's, so it also works on sharded weights and in a dry run.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from oomcast.agent.guard import nested, torch_private
from oomcast.agent.guard.splitting.rows import IGNORED, SIDES, BatchRows
from oomcast.agent.guard.state import batch_statistics, no_graph
from oomcast.common.catalog.frameworks import TRUSTED_MODULES

SUM = "sum"  # the loss is already divided by a count over the whole step
_STOCK = (
    "torch.",
    "transformers.",
    "peft.",
    "bitsandbytes.",
    "liger_kernel.",
    "deepspeed.",
    *TRUSTED_MODULES,
)
_TRUSTED = (
    "transformers.",
    "peft.",
    "accelerate.",
    "deepspeed.",
    "oomcast.agent.guard.",
    *TRUSTED_MODULES,
)
_BETWEEN = ("torch.", "oomcast.agent.virtual_gpu.", __name__)
_SCALING = frozenset(
    {"mul", "mul_", "div", "div_", "true_divide", "to", "float", "clone", "detach", "mean"}
)
_OPERATORS = {"truediv": "div", "itruediv": "div_", "imul": "mul_", "rmul": "mul"}
_PROBE_TOKENS = 16


@dataclass
class KnownLoss:
    weighting: str  # SUM, or the key in `BatchRows.counts` of what the loss averages over
    causal: bool  # no position reads a later one, so padding on the right is never read


def rows_are_independent(model: Any) -> bool:
    """True of the library's own models, unless they normalise over the batch."""
    return all(map(_is_stock, model.modules())) and not batch_statistics(model)


def _is_stock(module: Any) -> bool:
    """FSDP 2 gives a module a new class, made in torch, that derives from its own."""
    kinds = (kind for kind in type(module).__mro__ if issubclass(kind, torch.nn.Module))
    return all(kind.__module__.startswith(_STOCK) or "FSDP" in kind.__name__ for kind in kinds)


def has_router_loss(model: Any) -> bool:
    """A mixture of experts' balancing loss is a product of means over the batch."""
    configs = (vars(module).get("config") for module in model.modules())
    return any(getattr(config, "output_router_logits", False) for config in configs)


def depends_on_width(model: Any) -> bool:
    """Some rotary embeddings pick their frequencies by the batch's last position."""
    kinds = (str(vars(module).get("rope_type", "")) for module in model.modules())
    return any("dynamic" in kind or "longrope" in kind for kind in kinds)


def recognise(
    caller: Any, rows: BatchRows, constant: Any, run: Callable[[Any], Any]
) -> KnownLoss | None:
    """`run(batch)` computes the loss by calling the module `caller`; `constant` is the step's
    count of labels. Known means: the batch reached the model as it was, and the loss is one
    cross-entropy that only the libraries' own code made and scaled."""
    probe = _probe(rows)
    if probe is None:
        return None
    given = {name: value for name, value in nested.leaves(probe) if torch.is_tensor(value)}
    labels, versions = given["labels"], [torch_private.version(v) for v in given.values()]
    calls: list[bool] = []

    def called(module: Any, args: Any, kwargs: dict[str, Any]) -> None:
        passed = {name: value for name, value in kwargs.items() if torch.is_tensor(value)}
        calls.append(
            not args
            and all(value is given.get(name, constant) for name, value in passed.items())
            and given.keys() - passed.keys() <= {"labels"}
        )

    tracer = _Tracer(constant)
    with caller.register_forward_pre_hook(called, with_kwargs=True), no_graph(), tracer:
        loss = run(probe)
    untouched = versions == [torch_private.version(value) for value in given.values()]
    called_once = calls == [True] if caller.training else calls.count(True) == 1  # or generates
    if not called_once or len(tracer.targets) != 1 or not untouched:
        return None
    reduction, counted = tracer.state_of(loss), int(tracer.targets[0].sum())
    causal = labels.dim() == 2 and counted == labels[:, 1:].numel()
    if reduction not in ("mean", SUM) or not (causal or counted == labels.numel()):
        return None
    return KnownLoss(SUM if reduction == SUM else "labels[1:]" if causal else "labels", causal)


def _probe(rows: BatchRows) -> Any:
    """The start of the shortest row, with every label valid, so that their count tells a shift."""
    if not rows.labelled:
        return None
    shortest = min(range(rows.count), key=lambda row: rows.length([row]))
    batch = rows.take([shortest], SIDES)
    names = [name for name, _ in nested.leaves(batch)]
    cut = set(names) <= {"input_ids", "attention_mask", "labels", "token_type_ids"}

    def adapted(name: str, value: Any) -> Any:
        if cut and torch.is_tensor(value) and value.dim() == 2:
            value = value[:, :_PROBE_TOKENS].contiguous()
        return value.clamp(min=0) if name == "labels" else value

    return nested.rebuild(batch, [adapted(*leaf) for leaf in nested.leaves(batch)])


class _Tracer(TorchFunctionMode):
    """Follows a cross-entropy's result through scaling: "mean", "total", or SUM once divided."""

    def __init__(self, constant: Any) -> None:
        super().__init__()
        self.targets: list[Any] = []  # for each cross-entropy, which targets counted
        self._constant = constant
        self._states: dict[int, tuple[Any, int, str]] = {}

    def state_of(self, tensor: Any) -> str | None:
        known, version, state = self._states.get(id(tensor), (None, 0, None))
        return state if known is tensor and version == torch_private.version(tensor) else None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        state = self._next_state(func, args, kwargs)
        result = func(*args, **kwargs)
        if state and _caller_is_trusted():
            self._states[id(result)] = (result, torch_private.version(result), state)
        return result

    def _next_state(self, func: Any, args: Any, kwargs: dict[str, Any]) -> str | None:
        if func is functional.cross_entropy:
            call = inspect.signature(func).bind(*args, **kwargs).arguments
            self.targets.append(call["target"] != call.get("ignore_index", IGNORED))
            plain = call.get("weight") is None and call.get("ignore_index", IGNORED) == IGNORED
            return (
                {"mean": "mean", "sum": "total"}.get(call.get("reduction", "mean"))
                if plain
                else None
            )
        name = getattr(func, "__name__", "")
        name = _OPERATORS.get(name[2:-2], name[2:-2]) if name.startswith("__") else name
        if name not in _SCALING or not (state := self.state_of(args[0])):
            return None
        operand = args[1] if len(args) > 1 else None
        by_count = operand is self._constant or (type(operand) is int and self._equals(operand))
        if state == "total" and "div" in name and by_count:
            return SUM
        return None if torch.is_tensor(operand) else state

    def _equals(self, number: int) -> bool:
        return type(self._constant) is int and number == self._constant


def _caller_is_trusted() -> bool:
    frame: Any = sys._getframe(1)
    while frame.f_globals.get("__name__", "").startswith(_BETWEEN):
        frame = frame.f_back
    return bool(frame.f_globals.get("__name__", "").startswith(_TRUSTED))
