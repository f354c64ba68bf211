"""Ops that write to their arguments."""

from __future__ import annotations

from typing import Any

import torch

from oomcast.agent.virtual_gpu.cuda import generators
from oomcast.agent.virtual_gpu.dispatch import contents, results
from oomcast.agent.virtual_gpu.dispatch.inputs import Inputs
from oomcast.agent.virtual_gpu.dispatch.operators import Operator
from oomcast.agent.virtual_gpu.dispatch.plans import plan_of
from oomcast.agent.virtual_gpu.machine import machine
from oomcast.agent.virtual_gpu.tensor import arena, storage_info
from oomcast.agent.virtual_gpu.tensor.storage_info import (
    INVENTED,
    KNOWN,
    PLACEHOLDER,
    Layout,
    StorageInfo,
    peek,
)
from oomcast.agent.virtual_gpu.thread_state import HOST
from oomcast.agent.virtual_gpu.torch_private import storage_of

OVERWRITING = ("copy_", "fill_", "zero_")
Arguments = tuple[Any, ...]


def mutate(operator: Operator, args: Arguments, kwargs: dict[str, Any], inputs: Inputs) -> Any:
    if operator.outs:
        _size_outputs(operator, args, kwargs)
        inputs = Inputs(args, kwargs)
    targets = contents.written(operator, args, kwargs)
    if operator.blas and inputs.gpu != HOST:
        results.open_workspace(inputs.gpu)
    if operator.random and inputs.gpu == HOST and _initialises_weight(targets[0], inputs):
        if kwargs.get("generator") is None:
            generators.owe(operator.name, targets[0])
    elif machine.compute or _computable(operator, inputs, targets):
        return _compute(operator, args, kwargs, inputs, targets)
    for target in targets:
        storage_info.mark_unknown(target)
    if operator.fresh:
        return results.produce(operator, args, kwargs, Inputs(args, kwargs), inputs.gpu)
    if not operator.returns:
        return None
    given = operator.given(args, kwargs)
    returned = tuple(given[name] for name in operator.written)
    return returned[0] if operator.returns == 1 else returned


def _initialises_weight(target: Any, inputs: Inputs) -> bool:
    """Fewer than 16 normal draws are cached in pairs, which a count cannot reproduce."""
    return not machine.compute and inputs.trust == INVENTED and target.numel() >= 16


def _computable(operator: Operator, inputs: Inputs, targets: list[Any]) -> bool:
    if inputs.fake:
        return False
    largest = max((target.numel() for target in targets), default=0)
    if inputs.trust == INVENTED and any(target.is_floating_point() for target in targets):
        return largest <= PLACEHOLDER or operator.name in OVERWRITING
    return not operator.costly or inputs.gpu == HOST or largest <= contents.SMALL_FLOATS


def _compute(
    operator: Operator, args: Arguments, kwargs: dict[str, Any], inputs: Inputs, targets: list[Any]
) -> Any:
    result = results.execute(operator, args, kwargs, inputs.gpu)
    for target in targets:
        trust, storage = inputs.trust, storage_of(target)
        if operator.name in OVERWRITING and contents.covers(target, storage.nbytes()):
            trust = max((info.trust for info in inputs.infos[1:] if info), default=KNOWN)
        info = peek(target)
        if info is None and trust != KNOWN:
            info = storage.info = StorageInfo(HOST)
        if info is not None:
            info.trust, info.blank = trust, False
    if operator.fresh and inputs.gpu != HOST:
        for tensor in storage_info.tensors_in([result]):
            storage_info.attach(tensor, inputs.gpu, inputs.trust, operator.label)
    return result


def _size_outputs(operator: Operator, args: Arguments, kwargs: dict[str, Any]) -> None:
    """A kernel resizes an empty `out=` tensor, unseen."""
    outs = storage_info.tensors_in([kwargs.get(name) for name in operator.outs])
    if all(out.numel() for out in outs):
        return
    for out, layout in zip(outs, plan_of(operator.op, args, kwargs).outputs, strict=False):
        if not out.numel():
            resize(out, layout.shape)


def resize(tensor: Any, shape: Any) -> Any:
    storage, old = storage_of(tensor), peek(tensor)
    layout = Layout.dense(shape, tensor.dtype)
    size = layout.size + tensor.storage_offset() * tensor.element_size()
    if size <= storage.nbytes() or not layout.size:
        return tensor.resize_(shape)
    if old is None and storage.resizable():
        return tensor.resize_(shape)
    info = StorageInfo(old.gpu, old.trust) if old else StorageInfo(HOST)
    info.charge(size, "resize_", layout.shape, layout.dtype)
    limit = contents.SMALL_FLOATS if tensor.is_floating_point() else contents.SMALL_INTEGERS
    if not machine.compute and old and (old.fake or layout.elements > limit):
        info.trust, larger = INVENTED, storage_info.fake_storage(size, info)
    else:
        larger = arena.zeroed(size)
        larger.info, info.blank = info, not storage.nbytes()
        if storage.nbytes():
            _bytes(larger)[: storage.nbytes()] = _bytes(storage)
    return tensor.set_(larger, tensor.storage_offset(), layout.shape, layout.stride)


def _bytes(storage: Any) -> Any:
    return torch.empty(0, dtype=torch.uint8).set_(storage)
