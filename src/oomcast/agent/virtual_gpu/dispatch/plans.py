"""Learns what an operator would allocate on CUDA, by running it on the meta device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from oomcast.agent.virtual_gpu import torch_private
from oomcast.agent.virtual_gpu.kernels import temporaries
from oomcast.agent.virtual_gpu.kernels.temporaries import Temporary
from oomcast.agent.virtual_gpu.tensor.storage_info import Layout, tensors_in
from oomcast.agent.virtual_gpu.timing.operators import cost_of
from oomcast.agent.virtual_gpu.timing.rates import Cost
from oomcast.agent.virtual_gpu.torch_private import Arguments, OpOverload

MAX_PLANS = 50_000
_META = torch.device("meta")
_OPTIONS = frozenset((bool, float, torch.dtype, torch.device, torch.layout))
Tensor = torch.Tensor  # Looked up for every argument of every operator.


class OpPlan(NamedTuple):
    """The outputs, temporaries and cost of an operator, for inputs of certain shapes."""

    result: Any  # what the op returns, with a Layout for each tensor
    outputs: list[Layout]
    before: Sequence[Temporary]  # allocated before the outputs
    after: Sequence[Temporary]
    cost: Cost


_plans: dict[tuple[object, ...], OpPlan] = {}


def plan_of(
    op: OpOverload, args: Arguments, kwargs: dict[str, object], switches: object = None
) -> OpPlan:
    """The plan of one call. It is learnt once for each set of shapes, dtypes and options.

    `switches` are the global settings that it depends on.
    """
    key: tuple[object, ...] = (id(op), _signature(args), switches)
    if kwargs:
        key += (*kwargs, _signature(tuple(kwargs.values())))
    plan = _plans.get(key)
    if plan is None:
        if len(_plans) >= MAX_PLANS:
            _plans.clear()
        plan = _plans[key] = _learn(op, args, kwargs)
    return plan


def forget() -> None:
    """Drop all plans, since the GPU has changed."""
    _plans.clear()


def rebuild(result: object, function: Callable[..., object], kind: type = Layout) -> Any:
    """Copy nested lists and tuples, applying `function` to each item of this `kind`.

    It runs for most operators, so it is kept simpler and faster than `pytree`.
    """
    if isinstance(result, kind):
        return function(result)
    if isinstance(result, (list, tuple)):
        items = [rebuild(item, function, kind) for item in result]
        return items if isinstance(result, list) else tuple(items)
    return result


def _signature(values: Sequence[Any]) -> tuple[object, ...]:
    """A hashable key for arguments, in which a tensor counts only by its layout."""
    parts: list[object] = []
    for value in values:
        kind = type(value)
        if kind is int or value is None:
            parts.append(value)
        elif isinstance(value, Tensor):
            parts.append((value.shape, value.stride(), value.dtype))
        elif kind is list or kind is tuple:
            parts.append(_signature(value))
        elif kind not in _OPTIONS and isinstance(value, torch_private.NativeGenerator):
            parts.append(None)
        else:
            parts.append((kind, value))  # 1, 1.0 and True promote differently
    return tuple(parts)


def _on_meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=_META)


def _learn(op: OpOverload, args: Arguments, kwargs: dict[str, object]) -> OpPlan:
    meta_args = rebuild(args, _on_meta, Tensor)
    options = {name: rebuild(value, _on_meta, Tensor) for name, value in kwargs.items()}
    if any(a.name == "device" and a.kwarg_only for a in torch_private.schema(op).arguments):
        options["device"] = _META
    if "generator" in options:
        options["generator"] = None
    result = temporaries.SHAPES.get(op, op)(*meta_args, **options)
    outputs = tensors_in([result])
    before, after = temporaries.temporaries(op, meta_args, options, outputs)
    cost = cost_of(
        op.overloadpacket.__name__,
        torch.Tag.pointwise in op.tags,
        meta_args,
        tensors_in([*meta_args, *options.values()]),
        outputs,
        sum(buffer.size for buffer in (*before, *after)),
    )
    layouts = list(map(Layout.of, outputs))
    return OpPlan(rebuild(result, Layout.of, Tensor), layouts, before, after, cost)
