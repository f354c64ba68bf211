"""The function mode: it sees which device Python asked for, and tells C++ "cpu".

The real device reaches the dispatch mode through `thread_state.tls`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch.overrides import TorchFunctionMode

from oomcast.agent.virtual_gpu import torch_private
from oomcast.agent.virtual_gpu.dispatch import reads
from oomcast.agent.virtual_gpu.dispatch.inputs import CPU, OTHER_DEVICE, index_of
from oomcast.agent.virtual_gpu.machine import machine
from oomcast.agent.virtual_gpu.tensor import moves, storage_info
from oomcast.agent.virtual_gpu.tensor.moves import as_device
from oomcast.agent.virtual_gpu.thread_state import HOST, tls
from oomcast.agent.virtual_gpu.torch_private import Arguments

T = TypeVar("T")

TensorBase = torch_private.TensorBase


class PlacementMode(TorchFunctionMode):
    """Notes each torch function's arguments and device before PyTorch runs it on the CPU."""

    def __torch_function__(
        self,
        function: Callable[..., object],
        types: Sequence[type],
        args: Arguments = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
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


mode = PlacementMode()


def _placed(function: Callable[..., T], args: Arguments, kwargs: dict[str, Any]) -> T:
    """Call a function with `device="cpu"`, and with `tls.target` set to the device asked for."""
    if kwargs.get("pin_memory"):
        kwargs = {**kwargs, "pin_memory": False}
    if kwargs.get("device") is None or torch_private.in_fake_tensor_mode():
        return function(*args, **kwargs)
    gpu = index_of(as_device(kwargs["device"]))
    if gpu == OTHER_DEVICE:
        return function(*args, **kwargs)
    outer, tls.target = tls.target, gpu
    try:
        return function(*args, **{**kwargs, "device": CPU})
    finally:
        tls.target = outer


def _factory(function: Callable[..., T], args: Arguments, kwargs: dict[str, object]) -> T:
    """Call `torch.zeros` or the like. Its result does not follow a tensor argument to a GPU."""
    outer, tls.call = tls.call, ()
    try:
        return _placed(function, args, kwargs)
    finally:
        tls.call = outer


def _from_data(
    function: Callable[..., torch.Tensor], args: Arguments, kwargs: dict[str, Any]
) -> object:
    """Call `torch.tensor` or the like on the host, and then move the result.

    C++ would do the move itself with every mode switched off, where we could not see it.
    """
    kwargs = {name: value for name, value in kwargs.items() if name != "pin_memory"}
    method = function is TensorBase.new_tensor or function is TensorBase.new
    position = 1 if method else 0  # of the data, which follows `self` in a method
    data = args[position] if len(args) > position else kwargs.get("data")
    device = kwargs.pop("device", None)
    if device is None:
        source = args[0] if method else data
        device = (
            source.device if isinstance(source, torch.Tensor) else torch_private.default_device()
        )
    device = as_device(CPU if device is None else device)
    if index_of(device) == OTHER_DEVICE or torch_private.in_fake_tensor_mode():
        return function(*args, **kwargs, device=device)
    grad = kwargs.pop("requires_grad", False)
    if isinstance(data, (list, tuple)) and data and isinstance(data[0], torch.Tensor):
        args = (*args[:position], _numbers(data), *args[position + 1 :])
        if not method and len(args) == 1 and kwargs.get("dtype") is None:
            kwargs["dtype"] = data[0].dtype
    # `tensor.new(3, 4)` is given sizes and not data, so it allocates on the device at once.
    sized = function is TensorBase.new and not isinstance(data, (list, tuple))
    outer = tls.call, tls.target
    tls.call, tls.target = (), index_of(device) if sized else None
    try:
        result = function(*args, **kwargs, device=CPU)
    finally:
        tls.call, tls.target = outer
    result = moves.to(result, device)
    return result.requires_grad_() if grad else result


def _numbers(data: Sequence[object]) -> list[object]:
    return [item.item() if isinstance(item, torch.Tensor) else item for item in data]


def _device(
    function: Callable[..., torch.device], args: Arguments, kwargs: dict[str, object]
) -> torch.device:
    """`torch.device(0)`, which means the first accelerator."""
    return as_device(args[0]) if args and type(args[0]) is int else function(*args, **kwargs)


def _to_list(function: Callable[..., object], args: Arguments, kwargs: dict[str, object]) -> object:
    info = storage_info.info_of(args[0])
    reads.report(args[0], info)
    if info is not None and info.fake:
        with torch_private.without_dispatch_mode():
            return torch.full(args[0].shape, info.fill, dtype=args[0].dtype).tolist()
    return function(*args, **kwargs)


def _to_numpy(function: Callable[..., T], args: Arguments, kwargs: dict[str, object]) -> T:
    gpu = storage_info.gpu_of(args[0])
    if gpu != HOST and not kwargs.get("force"):
        raise TypeError(
            f"can't convert cuda:{gpu} device type tensor to numpy. "
            "Use Tensor.cpu() to copy the tensor to host memory first."
        )
    reads.report(args[0], storage_info.info_of(args[0]))
    return function(*args, **kwargs)


def _describe(function: Callable[..., str], args: Arguments, kwargs: dict[str, object]) -> str:
    """`repr(tensor)`, without the allocations that laying out its elements would make."""
    tensor, gpu = args[0], storage_info.gpu_of(args[0])
    is_subclass = type(tensor) not in (torch.Tensor, torch.nn.Parameter)
    if storage_info.info_of(tensor) is None or is_subclass:
        return function(*args, **kwargs)
    where = "" if gpu == HOST else f", device='cuda:{gpu}'"
    if storage_info.is_fake(tensor):
        return f"tensor(..., size={tuple(tensor.shape)}, dtype={tensor.dtype}{where})"
    with torch_private.without_dispatch_mode():
        return f"{repr(tensor.detach().clone())[:-1]}{where})"


def _data(function: Callable[..., T], args: Arguments, kwargs: dict[str, object]) -> T:
    """`tensor.data`, which older torch refuses for an inference tensor under a dispatch mode."""
    if type(args[0]) is torch.Tensor and args[0].is_inference():
        with torch_private.without_dispatch_mode():
            return function(*args)
    return function(*args)


def _set_requires_grad(function: Callable[..., T], args: Arguments, kwargs: dict[str, object]) -> T:
    machine.weights_changed()
    return function(*args, **kwargs)


def _plain(function: Callable[..., T], args: Arguments, kwargs: dict[str, object]) -> T:
    return function(*args, **kwargs)


_FACTORIES = "empty empty_strided zeros ones full arange linspace logspace eye rand randn randint"
# Functions that need more than their `device=` replaced: `handler(function, args, kwargs)`.
_SPECIAL: dict[object, Callable[[Any, Arguments, dict[str, object]], object]] = {
    **{getattr(torch, name): _factory for name in [*_FACTORIES.split(), "randperm"]},
    **dict.fromkeys((torch.tensor, torch.as_tensor, torch.asarray), _from_data),
    **dict.fromkeys((TensorBase.new_tensor, TensorBase.new), _from_data),
    torch.device: _device,
    torch_private.parse_to: lambda function, args, kwargs: moves.parse(args, kwargs),
    vars(TensorBase)["data"].__get__: _data,
    vars(TensorBase)["requires_grad"].__set__: _set_requires_grad,
    TensorBase.requires_grad_: _set_requires_grad,
    TensorBase.detach_: _set_requires_grad,
    TensorBase.tolist: _to_list,
    TensorBase.numpy: _to_numpy,
    torch.Tensor.__array__: _to_numpy,
    torch.Tensor.__repr__: _describe,
    moves.to: _plain,
}
