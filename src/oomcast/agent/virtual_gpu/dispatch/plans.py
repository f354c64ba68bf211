"""What an op would allocate on CUDA, learnt from its meta kernel once for each signature."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from oomcast.agent.virtual_gpu import torch_private
from oomcast.agent.virtual_gpu.kernels import temporaries
from oomcast.agent.virtual_gpu.kernels.temporaries import Temporary
from oomcast.agent.virtual_gpu.tensor.storage_info import Layout, tensors_in

MAX_PLANS = 50_000
_META = torch.device("meta")
Tensor = torch.Tensor


class Plan(NamedTuple):
    result: Any  # what the op returns, with a Layout for each tensor
    outputs: list[Layout]
    before: Sequence[Temporary]  # allocated before the outputs
    after: Sequence[Temporary]


_plans: dict[Any, Plan] = {}


def plan_of(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Plan:
    key: Any = (id(op), _signature(args))
    if kwargs:
        key += (*kwargs, _signature(tuple(kwargs.values())))
    plan = _plans.get(key)
    if plan is None:
        if len(_plans) >= MAX_PLANS:
            _plans.clear()
        plan = _plans[key] = _learn(op, args, kwargs)
    return plan


def rebuild(result: Any, function: Callable[[Any], Any], kind: type = Layout) -> Any:
    if isinstance(result, kind):
        return function(result)
    if isinstance(result, (list, tuple)):
        items = [rebuild(item, function, kind) for item in result]
        return items if isinstance(result, list) else tuple(items)
    return result


def _signature(values: Sequence[Any]) -> tuple[Any, ...]:
    parts: list[Any] = []
    for value in values:
        kind = type(value)
        if kind is int or value is None:
            parts.append(value)
        elif isinstance(value, Tensor):
            parts.append((value.shape, value.stride(), value.dtype))
        elif kind is list or kind is tuple:
            parts.append(_signature(value))
        elif isinstance(value, torch_private.C.Generator):
            parts.append(None)
        else:
            parts.append((kind, value))  # 1, 1.0 and True promote differently
    return tuple(parts)


def _twin(tensor: Any) -> Any:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=_META)


def _learn(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Plan:
    twins = rebuild(args, _twin, Tensor)
    options = {name: rebuild(value, _twin, Tensor) for name, value in kwargs.items()}
    if any(a.name == "device" and a.kwarg_only for a in torch_private.schema(op).arguments):
        options["device"] = _META
    if "generator" in options:
        options["generator"] = None
    result = temporaries.SHAPES.get(op, op)(*twins, **options)
    outputs = tensors_in([result])
    before, after = temporaries.temporaries(op, twins, options, outputs)
    return Plan(rebuild(result, Layout.of, Tensor), list(map(Layout.of, outputs)), before, after)
