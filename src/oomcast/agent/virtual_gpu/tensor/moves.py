"""`Tensor.to`, `.cuda`, `.cpu` and `.type_as`, for moves between the host and virtual GPUs."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.types import Device

from oomcast.agent.virtual_gpu import torch_private
from oomcast.agent.virtual_gpu.dispatch.inputs import CPU, OTHER_DEVICE, index_of
from oomcast.agent.virtual_gpu.tensor.storage_info import gpu_of
from oomcast.agent.virtual_gpu.thread_state import HOST, tls
from oomcast.agent.virtual_gpu.torch_private import Arguments

_native_to: Callable[..., torch.Tensor] = torch_private.TensorBase.to
_PLAIN = (torch.Tensor, torch.nn.Parameter)


def as_device(device: torch.device | str | int) -> torch.device:
    """`torch.device(device)`, where a bare number means a CUDA device, as on a real GPU."""
    with torch_private.without_function_mode():
        return torch.device("cuda", device) if isinstance(device, int) else torch.device(device)


def parse(
    args: Arguments, kwargs: dict[str, object]
) -> tuple[torch.device | None, torch.dtype | None, bool, object]:
    """The device, dtype, `non_blocking` and memory format that the arguments of `to` name."""
    if args and type(args[0]) is int:
        args = (as_device(args[0]), *args[1:])
    if type(index := kwargs.get("device")) is int:
        kwargs = {**kwargs, "device": as_device(index)}
    with torch_private.without_function_mode():
        device, dtype, non_blocking, memory_format = torch_private.parse_to(*args, **kwargs)
    if args and isinstance(args[0], torch.Tensor):
        device = args[0].device  # C++ takes that tensor to be on the CPU.
    return device, dtype, non_blocking, memory_format


def to(tensor: torch.Tensor, *args: object, **kwargs: object) -> Any:
    """`Tensor.to`. A subclass's `__torch_function__` may make it return anything."""
    if type(tensor) is torch.nn.UninitializedParameter:  # it refuses even to give its shape
        tensor = tensor.data
    # A tensor subclass, or a function mode other than ours, must see the call as it normally would.
    watched = type(tensor) not in _PLAIN or torch_private.count_function_modes() > 1
    if watched and torch.overrides.has_torch_function_unary(tensor):
        return torch.overrides.handle_torch_function(to, (tensor,), tensor, *args, **kwargs)
    with torch_private.without_function_mode():
        if not kwargs and len(args) == 1 and type(args[0]) is torch.dtype:
            return _native_to(tensor, args[0])
        return _to(tensor, args, kwargs)


def _to(tensor: torch.Tensor, args: Arguments, kwargs: dict[str, object]) -> Any:
    copy = kwargs.pop("copy", False)
    device, dtype, non_blocking, memory_format = parse(args, kwargs)
    options = {"dtype": dtype or tensor.dtype, "non_blocking": non_blocking, "copy": copy}
    if memory_format is not None:
        options["memory_format"] = memory_format
    source = gpu_of(tensor)
    target = source if device is None else index_of(device)
    if target == OTHER_DEVICE or (source == HOST and tensor.is_meta):
        return _native_to(tensor, device=CPU if target >= 0 else device, **options)
    if target == source:
        return _native_to(tensor, **options)
    if tensor.requires_grad and torch.is_grad_enabled():
        return _Move.apply(tensor, source, target, options)
    return _copy(tensor, target, options)


def _copy(tensor: torch.Tensor, target: int, options: Mapping[str, object]) -> torch.Tensor:
    """Copy a tensor. To C++ both are on the CPU, and `tls.target` gives the copy its GPU."""
    outer, tls.target = tls.target, target
    try:
        with torch_private.without_function_mode():
            return _native_to(tensor, device=CPU, **{**options, "copy": True})
    finally:
        tls.target = outer


class _Move(torch.autograd.Function):
    """A move between devices whose gradient moves back.

    Autograd sees only the CPU, so by itself it would leave the gradient on the wrong device.
    """

    @staticmethod
    def forward(
        context: Any, tensor: torch.Tensor, source: int, target: int, options: Mapping[str, object]
    ) -> torch.Tensor:
        context.source, context.dtype = source, tensor.dtype
        return _copy(tensor, target, options)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        return _copy(gradient, context.source, {"dtype": context.dtype}), None, None, None


def cuda(
    tensor: torch.Tensor, device: Device = None, non_blocking: bool = False, **kwargs: object
) -> object:
    return to(tensor, "cuda" if device is None else device, non_blocking=non_blocking, **kwargs)


def cpu(tensor: torch.Tensor, **kwargs: object) -> object:
    return to(tensor, CPU, **kwargs)


def type_as(tensor: torch.Tensor, other: torch.Tensor) -> object:
    return to(tensor, other.device, other.dtype)
