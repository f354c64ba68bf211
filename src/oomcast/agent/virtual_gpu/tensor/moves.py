"""`Tensor.to` and its relatives."""

from __future__ import annotations

from typing import Any

import torch

from oomcast.agent.virtual_gpu import torch_private
from oomcast.agent.virtual_gpu.dispatch.inputs import CPU, ELSEWHERE, index_of
from oomcast.agent.virtual_gpu.tensor.storage_info import gpu_of
from oomcast.agent.virtual_gpu.thread_state import HOST, tls

_native_to = torch_private.TensorBase.to
_PLAIN = (torch.Tensor, torch.nn.Parameter)


def as_device(device: Any) -> Any:
    with torch_private.without_function_mode():
        return torch.device("cuda", device) if isinstance(device, int) else torch.device(device)


def parse(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The device, dtype, `non_blocking` and memory format that the arguments of `to` name."""
    if args and type(args[0]) is int:
        args = (as_device(args[0]), *args[1:])
    if type(kwargs.get("device")) is int:
        kwargs = {**kwargs, "device": as_device(kwargs["device"])}
    with torch_private.without_function_mode():
        device, *rest = torch_private.parse_to(*args, **kwargs)
    return (args[0].device if args and isinstance(args[0], torch.Tensor) else device, *rest)


def to(tensor: Any, *args: Any, **kwargs: Any) -> Any:
    if type(tensor) is torch.nn.UninitializedParameter:  # it refuses even to give its shape
        tensor = tensor.data
    watched = type(tensor) not in _PLAIN or torch_private.function_modes() > 1
    if watched and torch.overrides.has_torch_function_unary(tensor):
        return torch.overrides.handle_torch_function(to, (tensor,), tensor, *args, **kwargs)
    with torch_private.without_function_mode():
        if not kwargs and len(args) == 1 and type(args[0]) is torch.dtype:
            return _native_to(tensor, args[0])
        return _to(tensor, args, kwargs)


def _to(tensor: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    copy = kwargs.pop("copy", False)
    device, dtype, non_blocking, memory_format = parse(args, kwargs)
    options = {"dtype": dtype or tensor.dtype, "non_blocking": non_blocking, "copy": copy}
    if memory_format is not None:
        options["memory_format"] = memory_format
    source = gpu_of(tensor)
    target = source if device is None else index_of(device)
    if target == ELSEWHERE or (source == HOST and tensor.is_meta):
        return _native_to(tensor, device=CPU if target >= 0 else device, **options)
    if target == source:
        return _native_to(tensor, **options)
    if tensor.requires_grad and torch.is_grad_enabled():
        return _Move.apply(tensor, source, target, options)
    return _copy(tensor, target, options)


def _copy(tensor: Any, target: int, options: dict[str, Any]) -> Any:
    outer, tls.target = tls.target, target
    try:
        with torch_private.without_function_mode():
            return _native_to(tensor, device=CPU, **{**options, "copy": True})
    finally:
        tls.target = outer


class _Move(torch.autograd.Function):
    """Autograd sees one device, and would leave the gradient on the wrong one."""

    @staticmethod
    def forward(context: Any, tensor: Any, source: int, target: int, options: Any) -> Any:
        context.source, context.dtype = source, tensor.dtype
        return _copy(tensor, target, options)

    @staticmethod
    def backward(context: Any, gradient: Any) -> Any:
        return _copy(gradient, context.source, {"dtype": context.dtype}), None, None, None


def cuda(tensor: Any, device: Any = None, non_blocking: bool = False, **kwargs: Any) -> Any:
    return to(tensor, "cuda" if device is None else device, non_blocking=non_blocking, **kwargs)


def cpu(tensor: Any, **kwargs: Any) -> Any:
    return to(tensor, CPU, **kwargs)


def type_as(tensor: Any, other: Any) -> Any:
    return to(tensor, other.device, other.dtype)
