"""Ops whose result depends on values, when the values may be invented."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from oomcast.agent.virtual_gpu import call_sites
from oomcast.agent.virtual_gpu.dispatch.inputs import Inputs
from oomcast.agent.virtual_gpu.dispatch.operators import Operator
from oomcast.agent.virtual_gpu.machine import machine
from oomcast.agent.virtual_gpu.tensor import storage_info
from oomcast.agent.virtual_gpu.tensor.storage_info import (
    ASSUMED,
    INVENTED,
    KNOWN,
    Layout,
    StorageInfo,
)
from oomcast.agent.virtual_gpu.thread_state import HOST, tls

MAX_INVENTED_INDICES = 2**24
Arguments = tuple[Any, ...]


def report(tensor: Any, info: StorageInfo | None) -> None:
    """Python has looked at a value. Inside a model, it may choose what runs next."""
    if info is None or tls.in_kernel_wrapper:
        return
    if info.gpu != HOST:
        machine.synchronize()
    if info.trust != INVENTED or machine.compute:
        return
    site, journal = call_sites.current(), machine.journal
    if journal.module and journal.phase != "setup" and not tensor.dtype.is_floating_point:
        machine.note("guess", "branch", site)
    elif not call_sites.is_library(site):
        machine.note("assumption", "read", site)


def _scalar(operator: Operator, args: Arguments, kwargs: dict[str, Any], inputs: Inputs) -> Any:
    tensor, info = args[0], inputs.infos[0]
    report(tensor, info)
    if info is not None and info.fake:
        tensor = torch.full((), info.fill, dtype=tensor.dtype)
    return operator.op(tensor)


def _compare(operator: Operator, args: Arguments, kwargs: dict[str, Any], inputs: Inputs) -> Any:
    if not inputs.fake:
        return operator.op(*args, **kwargs)
    return inputs.infos[0] is inputs.infos[1] and args[0].shape == args[1].shape


def _sized_by_values(
    operator: Operator, args: Arguments, kwargs: dict[str, Any], inputs: Inputs
) -> Any:
    deciding = inputs.infos[1] if operator.name == "masked_select" else inputs.infos[0]
    if inputs.gpu != HOST:
        machine.journal.shapes_from_values += 1
        machine.synchronize()
    if deciding is not None and (deciding.fake or deciding.trust == INVENTED):
        return _largest(operator, args, kwargs, inputs.gpu)
    if inputs.fake:
        count = int(args[1].expand(torch.broadcast_shapes(args[0].shape, args[1].shape)).sum())
        return storage_info.make(Layout.dense([count], args[0].dtype), inputs.gpu, operator.name)
    result = operator.op(*args, **kwargs)
    if inputs.gpu != HOST or inputs.trust != KNOWN:
        for tensor in storage_info.tensors_in([result]):
            storage_info.attach(tensor, inputs.gpu, inputs.trust, operator.name)
    return result


def _largest(operator: Operator, args: Arguments, kwargs: dict[str, Any], gpu: int) -> Any:
    source, name = args[0], operator.name
    given = operator.given(args, kwargs)
    if name == "repeat_interleave" and given.get("output_size") is not None:
        return storage_info.make(Layout.dense([given["output_size"]], source.dtype), gpu, name)
    if not tls.in_kernel_wrapper:
        bounded = name not in ("bincount", "repeat_interleave")
        kind, message = ("assumption", "largest") if bounded else ("guess", "branch")
        machine.note(kind, message, call_sites.current())
    if name == "nonzero" and source.numel() <= MAX_INVENTED_INDICES:
        result = torch.ones(source.shape, dtype=torch.bool).nonzero()
        storage_info.attach(result, gpu, ASSUMED, name)
        return result
    count = max(given.get("minlength", 0), 1) if name == "bincount" else source.numel()
    first = {
        "nonzero": Layout.dense([count, source.dim()], torch.int64),
        "bincount": Layout.dense([count], torch.int64),
        "unique_dim": Layout.dense(source.shape, source.dtype),
    }.get(name, Layout.dense([count], source.dtype))
    rest = [Layout.dense(source.shape, torch.int64), Layout.dense([count], torch.int64)]
    results = [
        storage_info.make(layout, gpu, name) for layout in [first, *rest][: operator.returns]
    ]
    return results[0] if len(results) == 1 else tuple(results)


Reader = Callable[[Operator, Arguments, dict[str, Any], Inputs], Any]
READERS: dict[str, Reader] = {
    "_local_scalar_dense": _scalar,
    "equal": _compare,
    "allclose": _compare,
    **dict.fromkeys(
        ("nonzero", "masked_select", "bincount", "repeat_interleave"), _sized_by_values
    ),
    **dict.fromkeys(("_unique", "_unique2", "unique_dim", "unique_consecutive"), _sized_by_values),
}
