"""The function mode: it sees what Python asked for, before C++ reduces every device to "cpu"."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from oomcast.agent.virtual_gpu import torch_private
from oomcast.agent.virtual_gpu.dispatch import reads
from oomcast.agent.virtual_gpu.dispatch.inputs import CPU, ELSEWHERE, index_of
from oomcast.agent.virtual_gpu.tensor import moves, storage_info
from oomcast.agent.virtual_gpu.tensor.moves import as_device
from oomcast.agent.virtual_gpu.thread_state import HOST, tls

Arguments = tuple[Any, ...]
Base = torch_private.TensorBase


class Placement(TorchFunctionMode):
    def __torch_function__(
        self, function: Any, types: Any, args: Arguments = (), kwargs: Any = None
    ) -> Any:
        special = _SPECIAL.get(function)
        if special is not None:
            return special(function, args, kwargs or {})
        outer = tls.call
        try:
            if not kwargs:
                tls.call = args
                return function(*args)
            tls.call = (*args, *kwargs.values())
            if "device" in kwargs or "pin_memory" in kwargs:
                return _placed(function, args, kwargs)
            return function(*args, **kwargs)
        finally:
            tls.call = outer


mode = Placement()


def _placed(function: Any, args: Arguments, kwargs: dict[str, Any]) -> Any:
    if kwargs.get("pin_memory"):
        kwargs = {**kwargs, "pin_memory": False}
    if kwargs.get("device") is None or torch_private.is_faking():
        return function(*args, **kwargs)
    gpu = index_of(as_device(kwargs["device"]))
    if gpu == ELSEWHERE:
        return function(*args, **kwargs)
    outer, tls.target = tls.target, gpu
    try:
        return function(*args, **{**kwargs, "device": CPU})
    finally:
        tls.target = outer


def _factory(function: Any, args: Arguments, kwargs: dict[str, Any]) -> Any:
    """These do not follow their arguments to a GPU."""
    outer, tls.call = tls.call, ()
    try:
        return _placed(function, args, kwargs)
    finally:
        tls.call = outer


def _from_data(function: Any, args: Arguments, kwargs: dict[str, Any]) -> Any:
    """C++ builds these on the host and moves them with every mode switched off."""
    kwargs = {name: value for name, value in kwargs.items() if name != "pin_memory"}
    method = function is Base.new_tensor or function is Base.new
    data = args[method] if len(args) > method else kwargs.get("data")
    device = kwargs.pop("device", None)
    if device is None:
        source = args[0] if method else data
        device = (
            source.device if isinstance(source, torch.Tensor) else torch_private.default_device()
        )
    device = as_device(CPU if device is None else device)
    if index_of(device) == ELSEWHERE or torch_private.is_faking():
        return function(*args, **kwargs, device=device)
    grad = kwargs.pop("requires_grad", False)
    if isinstance(data, (list, tuple)) and data and isinstance(data[0], torch.Tensor):
        args = (*args[:method], _numbers(data), *args[method + 1 :])
        if not method and len(args) == 1 and kwargs.get("dtype") is None:
            kwargs["dtype"] = data[0].dtype
    sized = function is Base.new and not isinstance(data, (list, tuple))
    outer = tls.call, tls.target
    tls.call, tls.target = (), index_of(device) if sized else None
    try:
        result = function(*args, **kwargs, device=CPU)
    finally:
        tls.call, tls.target = outer
    result = moves.to(result, device)
    return result.requires_grad_() if grad else result


def _numbers(data: Any) -> list[Any]:
    return [item.item() if isinstance(item, torch.Tensor) else item for item in data]


def _device(function: Any, args: Arguments, kwargs: dict[str, Any]) -> Any:
    return as_device(args[0]) if args and type(args[0]) is int else function(*args, **kwargs)


def _to_list(function: Any, args: Arguments, kwargs: dict[str, Any]) -> Any:
    info = storage_info.info_of(args[0])
    reads.report(args[0], info)
    if info is not None and info.fake:
        with torch_private.without_dispatch_mode():
            return torch.full(args[0].shape, info.fill, dtype=args[0].dtype).tolist()
    return function(*args, **kwargs)


def _to_numpy(function: Any, args: Arguments, kwargs: dict[str, Any]) -> Any:
    gpu = storage_info.gpu_of(args[0])
    if gpu != HOST and not kwargs.get("force"):
        raise TypeError(
            f"can't convert cuda:{gpu} device type tensor to numpy. "
            "Use Tensor.cpu() to copy the tensor to host memory first."
        )
    reads.report(args[0], storage_info.info_of(args[0]))
    return function(*args, **kwargs)


def _describe(function: Any, args: Arguments, kwargs: dict[str, Any]) -> Any:
    """Printing a tensor does arithmetic on a few of its elements, to lay them out."""
    tensor, gpu = args[0], storage_info.gpu_of(args[0])
    if storage_info.info_of(tensor) is None or type(tensor) not in (
        torch.Tensor,
        torch.nn.Parameter,
    ):
        return function(*args, **kwargs)
    where = "" if gpu == HOST else f", device='cuda:{gpu}'"
    if storage_info.is_fake(tensor):
        return f"tensor(..., size={tuple(tensor.shape)}, dtype={tensor.dtype}{where})"
    with torch_private.without_dispatch_mode():
        return f"{repr(tensor.detach().clone())[:-1]}{where})"


def _plain(function: Any, args: Arguments, kwargs: dict[str, Any]) -> Any:
    return function(*args, **kwargs)


_FACTORIES = "empty empty_strided zeros ones full arange linspace logspace eye rand randn randint"
_SPECIAL: dict[Any, Callable[[Any, Arguments, dict[str, Any]], Any]] = {
    **{getattr(torch, name): _factory for name in [*_FACTORIES.split(), "randperm"]},
    **dict.fromkeys((torch.tensor, torch.as_tensor, torch.asarray), _from_data),
    **dict.fromkeys((Base.new_tensor, Base.new), _from_data),
    torch.device: _device,
    torch_private.parse_to: lambda function, args, kwargs: moves.parse(args, kwargs),
    Base.tolist: _to_list,
    Base.numpy: _to_numpy,
    torch.Tensor.__array__: _to_numpy,
    torch.Tensor.__repr__: _describe,
    moves.to: _plain,
}
