"""Tensors and storages say "cuda" to Python."""

from __future__ import annotations

import collections
import functools
from typing import Any

import torch

from oomcast.agent import patching
from oomcast.agent.virtual_gpu import torch_private
from oomcast.agent.virtual_gpu.dispatch import contents
from oomcast.agent.virtual_gpu.dispatch.inputs import CPU, index_of
from oomcast.agent.virtual_gpu.machine import machine
from oomcast.agent.virtual_gpu.tensor import moves, storage_info
from oomcast.agent.virtual_gpu.tensor.storage_info import INVENTED, StorageInfo, gpu_of, info_of
from oomcast.agent.virtual_gpu.thread_state import HOST, placing

Tensor = torch.Tensor
LEGACY_TYPES = {
    "Float": torch.float32, "Double": torch.float64, "Half": torch.float16,
    "BFloat16": torch.bfloat16, "Long": torch.int64, "Int": torch.int32, "Short": torch.int16,
    "Char": torch.int8, "Byte": torch.uint8, "Bool": torch.bool,
}  # fmt: skip
_cuda_device = functools.cache(moves.as_device)


def install() -> None:
    members = {
        "device": property(_device),
        "is_cuda": property(lambda tensor: _device(tensor).type == "cuda"),
        "is_cpu": property(lambda tensor: _device(tensor).type == "cpu"),
        "get_device": gpu_of,
        "to": moves.to,
        "cuda": moves.cuda,
        "cpu": moves.cpu,
        "type_as": moves.type_as,
        "record_stream": _record_stream,
        "pin_memory": _pin,
        "is_pinned": lambda tensor, device=None: hasattr(tensor.untyped_storage(), "pinned"),
    }
    for name, member in members.items():
        patching.replace(Tensor, name, member)
    patching.wrap(Tensor, "type")(_type)
    patching.wrap(Tensor, "_make_wrapper_subclass")(_make_wrapper)
    patching.wrap(torch.nn.Parameter, "__new__")(_new_parameter)
    patching.wrap(torch.UntypedStorage, "resize_")(_resize_storage)
    patching.wrap(torch.UntypedStorage, "clone")(_clone_storage)
    for name in ("size", "nbytes"):
        patching.wrap(torch.UntypedStorage, name)(_storage_size)
    patching.replace(torch_private.C, "_group_tensors_by_device_and_dtype", _group)
    patching.wrap(torch, "set_default_tensor_type")(_set_default_type)
    for name, dtype in LEGACY_TYPES.items():
        legacy = _Legacy(f"{name}Tensor", (), {"dtype": dtype, "is_cuda": True})
        patching.replace(torch.cuda, f"{name}Tensor", legacy, create=True)


def _device(tensor: Any) -> Any:
    with torch_private.without_function_mode():
        info = storage_info.peek(tensor) or info_of(tensor)
        return (
            torch_private.native_device(tensor)
            if info is None or info.gpu == HOST
            else _cuda_device(info.gpu)
        )


def _record_stream(tensor: Any, stream: Any) -> None:
    info = info_of(tensor)
    if info is not None and info.allocation is not None:
        machine.record_stream(info.allocation, stream.stream_id)


def _pin(tensor: Any, device: Any = None) -> Any:
    tensor.untyped_storage().pinned = True
    return tensor


class _Legacy(type):
    """`torch.cuda.FloatTensor` and the like."""

    dtype: Any

    def __call__(cls, *args: Any, device: Any = "cuda") -> Any:
        if args and not isinstance(args[0], (int, torch.Size)):
            return torch.tensor(args[0], dtype=cls.dtype).to(device)
        return torch.empty(*args or (0,), dtype=cls.dtype, device=device)

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, Tensor) and value.is_cuda and value.dtype is cls.dtype


def _set_default_type(original: Any, kind: Any) -> None:
    if isinstance(kind, str) and kind.startswith("torch.cuda."):
        kind = getattr(torch.cuda, kind.rpartition(".")[2])
    torch.set_default_device("cuda" if isinstance(kind, _Legacy) else None)
    if isinstance(kind, _Legacy):
        torch.set_default_dtype(kind.dtype)
    else:
        original(kind)


def _type(original: Any, tensor: Any, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
    if dtype is None:
        name = original(tensor)
        return name if gpu_of(tensor) == HOST else name.replace("torch.", "torch.cuda.")
    if isinstance(dtype, str) and dtype.startswith("torch.cuda."):
        dtype = getattr(torch.cuda, dtype.rpartition(".")[2])
    if isinstance(dtype, _Legacy):
        return tensor.to(tensor.device if tensor.is_cuda else "cuda", dtype.dtype)
    if isinstance(dtype, torch.dtype):
        return original(tensor, dtype, *args, **kwargs)
    return original(tensor.cpu(), dtype, *args, **kwargs)


def _make_wrapper(original: Any, *args: Any, **kwargs: Any) -> Any:
    """With "cuda" as its true device, a wrapper subclass would abort autograd."""
    gpu = index_of(moves.as_device(kwargs.get("device") or CPU))
    if gpu < 0:
        return original(*args, **kwargs)
    with torch_private.without_function_mode():
        wrapper = original(*args, **{**kwargs, "device": CPU})
        torch_private.storage_of(wrapper).info = StorageInfo(gpu)
    return wrapper


def _new_parameter(original: Any, *args: Any, **kwargs: Any) -> Any:
    """Weights are fake from the start, so that initialising them costs nothing."""
    parameter = original(*args, **kwargs)
    with torch_private.without_function_mode(), torch_private.without_dispatch_mode():
        plain = not hasattr(parameter, "__tensor_flatten__") and not parameter.is_meta
        if plain and not machine.compute:
            contents.fake_weight(parameter)
    return parameter


def _resize_storage(original: Any, storage: Any, size: int) -> Any:
    """FSDP frees and regains gathered weights this way. A mapped storage keeps its addresses."""
    info = getattr(storage, "info", None)
    if info is None and storage.resizable():
        return original(storage, size)
    if info is None:
        info = storage.info = StorageInfo(HOST)
    if size != storage.nbytes():
        last = info.allocation
        info.charge(size, "resize_", last.shape if last else ())
    physical = torch_private.C.StorageBase.nbytes(storage)
    if size > physical and not storage.resizable():
        larger = storage_info.fake_storage(size, info) if info.fake else torch.UntypedStorage(size)
        vars(larger).pop("info", None)
        torch_private.swap_memory(storage, larger)
    elif size > physical or (machine.compute and storage.resizable()):
        original(storage, size)
    info.size = size
    return storage


def _storage_size(original: Any, storage: Any) -> int:
    info = getattr(storage, "info", None)
    return int(original(storage) if info is None or info.size is None else info.size)


def _clone_storage(original: Any, storage: Any) -> Any:
    """`copy.deepcopy` comes here."""
    source = getattr(storage, "info", None)
    if source is None:
        return original(storage)
    info = StorageInfo(source.gpu, INVENTED if source.fake else source.trust)
    info.charge(storage.nbytes(), "clone")
    if source.fake:
        return storage_info.fake_storage(storage.nbytes(), info)
    with torch_private.without_dispatch_mode(), placing(HOST):
        copy = original(storage)
    copy.info = info
    return copy


def _group(lists: Any, with_indices: bool = False) -> dict[tuple[Any, Any], Any]:
    """Optimizers move their scalars to the device that each group is filed under."""
    groups: dict[tuple[Any, Any], list[int]] = collections.defaultdict(list)
    for index, tensor in enumerate(lists[0]):
        groups[tensor.device, tensor.dtype].append(index)
    return {
        key: (
            [[tensors[index] for index in indices] if tensors else [] for tensors in lists],
            indices if with_indices else [],
        )
        for key, indices in groups.items()
    }
