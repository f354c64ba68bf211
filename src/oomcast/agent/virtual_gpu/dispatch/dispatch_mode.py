"""The dispatch mode: it sees every op below autograd, skips the arithmetic and charges the GPU."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from oomcast.agent.virtual_gpu import torch_private
from oomcast.agent.virtual_gpu.dispatch import contents, mutations, operators, reads, results
from oomcast.agent.virtual_gpu.dispatch.inputs import CPU, ELSEWHERE, Inputs, destination
from oomcast.agent.virtual_gpu.dispatch.operators import Operator
from oomcast.agent.virtual_gpu.machine import machine
from oomcast.agent.virtual_gpu.tensor import storage_info
from oomcast.agent.virtual_gpu.tensor.storage_info import ASSUMED, KNOWN
from oomcast.agent.virtual_gpu.thread_state import HOST, tls

aten = torch.ops.aten
Arguments = tuple[Any, ...]
Handler = Callable[[Arguments, dict[str, Any]], Any]

# Ways to run an op, or a namespace of ops, that other modules add: `handler(op, args, kwargs)`.
HANDLERS: dict[Any, Callable[[Any, Arguments, dict[str, Any]], Any]] = {}
# Composite ops that CUDA composes differently.
COMPOSITES: dict[Any, Callable[..., Any]] = {}
_handlers: dict[int, Handler | None] = {}
_without_function_mode = torch_private.without_function_mode


class Device(torch_private.DispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if kwargs is None:
            kwargs = {}
        if types and any(map(_is_wrapper, types)):
            return NotImplemented  # it unwraps its own tensors, and they come back here
        try:
            handler = _handlers[id(op)]
        except KeyError:
            handler = _handlers[id(op)] = _handler_for(op)
        with _without_function_mode():
            return op(*args, **kwargs) if handler is None else handler(args, kwargs)


mode = Device()


@contextlib.contextmanager
def watching() -> Iterator[None]:
    """Within a handler, have the ops that are called seen in their turn."""
    torch_private.push_dispatch_mode(mode)
    try:
        yield
    finally:
        torch_private.pop_dispatch_mode()


@functools.cache
def _is_wrapper(kind: type) -> bool:
    own = getattr(kind, "__torch_dispatch__", None) is not torch.Tensor.__torch_dispatch__
    return own and kind.__name__ != "FakeTensor"


def _handler_for(op: Any) -> Handler | None:
    if special := HANDLERS.get(op) or HANDLERS.get(op.namespace):
        return functools.partial(special, op)
    if op.namespace in ("profiler", "prim") or op.name().startswith("aten::sym_"):
        return None
    operator = Operator(op)
    if operator.composite or op in COMPOSITES:  # inference mode has no autograd to decompose it
        stock = functools.partial(torch_private.decompose, op)
        return functools.partial(_decompose, COMPOSITES.get(op, stock))
    if operator.name in ("resize_", "resize_as_"):
        return _resize
    if operator.view:
        return None
    if op.namespace != "aten" and (kernel := torch_private.python_kernel(op)):
        return functools.partial(_library_op, operator, kernel)
    return functools.partial(_index if op is aten.index.Tensor else run, operator)


def run(operator: Operator, args: Arguments, kwargs: dict[str, Any]) -> Any:
    if torch_private.is_faking():  # as DTensor does, to learn the shape of a result
        return operator.op(*args, **kwargs)
    inputs, device = Inputs(args, kwargs), kwargs.get("device")
    gpu = inputs.gpu
    if device is not None or not inputs.tensors:
        gpu = destination(inputs, device)
        if gpu != ELSEWHERE and device is not None:
            kwargs = {**kwargs, "device": CPU}
            if kwargs.get("pin_memory"):
                kwargs["pin_memory"] = False
    if gpu == ELSEWHERE or (inputs.gpu == ELSEWHERE and not operator.like):
        return operator.op(*args, **kwargs)
    if inputs.tensors:
        tls.last = gpu
    if gpu == HOST and inputs.gpu == HOST and inputs.trust == KNOWN and not inputs.fake:
        if not (operator.blank or operator.name in operators.ZEROS) or operator.written:
            return results.execute(operator, args, kwargs, HOST)
    elif inputs.mixed:
        inputs.refuse_mixed(operator.name)
    if inputs.trust == ASSUMED and inputs.fake and operator.name in operators.SCATTERING:
        contents.fill_in_constants(inputs)
    if operator.written:
        return mutations.mutate(operator, args, kwargs, inputs)
    if reader := reads.READERS.get(operator.name):
        return reader(operator, args, kwargs, inputs)
    if gpu == HOST and inputs.gpu != HOST and not kwargs.get("non_blocking"):
        machine.synchronize()
    return results.produce(operator, args, kwargs, inputs, gpu)


def _decompose(function: Callable[..., Any], args: Arguments, kwargs: dict[str, Any]) -> Any:
    with watching():
        return function(*args, **kwargs)


def _resize(args: Arguments, kwargs: dict[str, Any]) -> Any:
    tensor, like = args
    return mutations.resize(tensor, like.shape if isinstance(like, torch.Tensor) else like)


def _index(operator: Operator, args: Arguments, kwargs: dict[str, Any]) -> Any:
    """A mask becomes the indices of its true elements, as it does inside the real kernel."""
    if storage_info.peek(args[0]) is None and not any(
        map(storage_info.peek, storage_info.tensors_in(args[1]))
    ):
        return operator.op(*args, **kwargs)
    indices = []
    for index in args[1]:
        if index is None or index.dtype not in (torch.bool, torch.uint8):
            indices.append(index)
        else:
            with watching():
                indices += index.nonzero().unbind(1)
    return run(operator, (args[0], indices), kwargs)


def _library_op(
    operator: Operator, kernel: Callable[..., Any], args: Arguments, kwargs: dict[str, Any]
) -> Any:
    """A library's kernel in Python makes its own tensors, and so is run rather than modelled."""
    gpu = Inputs(args, kwargs).gpu
    if gpu < 0 or machine.compute:
        return run(operator, args, kwargs)
    saved = tls.call, tls.in_kernel_wrapper
    tls.call, tls.in_kernel_wrapper = (), True
    try:
        with watching():
            result = kernel(*args, **kwargs)
    finally:
        tls.call, tls.in_kernel_wrapper = saved
    storage_info.written_natively([result, *args, *kwargs.values()])
    return result
