"""Which results are computed for real, and what stands in for the others."""

from __future__ import annotations

import math
from typing import Any

import torch

from oomcast.agent.virtual_gpu import call_sites
from oomcast.agent.virtual_gpu.dispatch.inputs import Inputs
from oomcast.agent.virtual_gpu.dispatch.operators import Operator
from oomcast.agent.virtual_gpu.dispatch.plans import Plan
from oomcast.agent.virtual_gpu.machine import machine
from oomcast.agent.virtual_gpu.tensor.storage_info import (
    ASSUMED,
    INVENTED,
    KNOWN,
    PLACEHOLDER,
    Layout,
    mark_unknown,
    tensors_in,
)
from oomcast.agent.virtual_gpu.torch_private import storage_of

# Elements up to which results are computed. Ids, masks and positions are whole numbers.
SMALL_FLOATS, SMALL_INTEGERS = 4096, 2**22
LARGEST_BATCH_DATA = 2**26  # floats that descend from a batch, such as pixels
LARGEST_ROUTING = 2**28
MAX_EXPERTS = 1024
CONSTANTS = {
    name: value
    for word, value in (("zeros", 0), ("ones", 1), ("full", None))
    for name in (word, f"{word}_like", f"new_{word}")
}


def affordable(operator: Operator, plan: Plan, inputs: Inputs) -> bool:
    """There is no cliff: what is known stays known through ops that do not much enlarge it."""
    if inputs.fake and not operator.like:
        return False
    trust = KNOWN if operator.like else inputs.trust
    largest = 0 if inputs.fake else max((t.numel() for t in inputs.tensors), default=0)
    floats = min(max(SMALL_FLOATS, largest), LARGEST_BATCH_DATA)
    integers = LARGEST_ROUTING if trust == ASSUMED else max(SMALL_INTEGERS, 4 * largest)
    if trust == INVENTED:
        floats = PLACEHOLDER
    elif operator.costly or operator.blank:
        if largest > SMALL_FLOATS and operator.costly:
            return False
        floats = SMALL_FLOATS
    return all(
        layout.elements <= (floats if layout.dtype.is_floating_point else integers)
        for layout in plan.outputs
    )


def constant(
    operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any], inputs: Inputs, dtype: Any
) -> tuple[Any, int]:
    """The one value that a fake result counts as, and how far that can be trusted."""
    if operator.name in CONSTANTS:
        return operator.given(args, kwargs).get("fill_value", CONSTANTS[operator.name]), KNOWN
    if dtype is not torch.bool:
        return (1 if operator.name == "sum" else None), INVENTED  # a count may be divided by
    first = inputs.infos[0] if inputs.fake else None
    if not operator.pointwise:
        keeps = operator.name in ("any", "all") or (first and inputs.tensors[0].dtype is dtype)
        if first and first.fake and keeps:
            return bool(first.fill), max(inputs.trust, ASSUMED)
        return None, INVENTED
    if not inputs.fake:
        return None, INVENTED
    stand_ins = {
        id(tensor): torch.full((), info.fill, dtype=tensor.dtype)
        if info is not None and info.fake
        else tensor[(0,) * tensor.dim()]
        for tensor, info in zip(inputs.tensors, inputs.infos, strict=True)
        if tensor.numel()
    }
    value = operator.op(*(stand_ins.get(id(arg), arg) for arg in args), **kwargs)
    trust = ASSUMED if checks_finiteness(operator, args) else max(inputs.trust, ASSUMED)
    return bool(value.all()), trust


def checks_finiteness(operator: Operator, args: tuple[Any, ...]) -> bool:
    """A forecast is for a run whose numbers stay finite."""
    if operator.name in ("eq", "ne"):
        return args[0] is args[1] or (isinstance(args[1], float) and math.isinf(args[1]))
    return operator.name in ("isnan", "isinf", "isposinf", "isneginf")


def choices(operator: Operator, given: dict[str, Any], layout: Layout) -> Any:
    """Indices spread evenly: each expert gets its share, and no token is one that ends a text."""
    source, dim = given["self"], given.get("dim", -1 if operator.name != "argmax" else None)
    options = source.numel() if dim is None or not source.dim() else source.shape[dim]
    start = 0 if operator.name == "sort" else options // 2
    spread = torch.arange(start, start + layout.elements) % max(options, 1)
    result = torch.empty_strided(layout.shape, layout.stride, dtype=layout.dtype)
    last = result.movedim(dim, -1) if dim is not None and result.dim() == source.dim() else result
    last.copy_(spread.view(last.shape))
    if operator.name == "topk" and machine.journal.module and options <= MAX_EXPERTS:
        most = options // max(given["k"], 1)
        machine.note("assumption", "routing", call_sites.current(), experts=options, most=most)
    return result


def fill_in_constants(inputs: Inputs) -> None:
    """Routers scatter their choices into large zeros, and count what is there afterwards."""
    pairs = [
        (t, info)
        for t, info in zip(inputs.tensors, inputs.infos, strict=True)
        if info and info.fake
    ]
    if all(info.trust == KNOWN and t.numel() <= LARGEST_BATCH_DATA for t, info in pairs):
        for tensor, info in pairs:
            torch.empty(0, dtype=tensor.dtype).set_(storage_of(tensor)).fill_(info.fill)
            info.fake = False
        inputs.fake = False


def fake_weight(tensor: Any) -> None:
    dense = tensor.layout is torch.strided
    if dense and tensor.is_floating_point() and tensor.numel() > SMALL_FLOATS:
        mark_unknown(tensor)


def covers(tensor: Any, size: int) -> bool:
    return bool(tensor.numel() * tensor.element_size() >= size)


def written(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    given = operator.given(args, kwargs)
    return tensors_in([given.get(name) for name in operator.written])
