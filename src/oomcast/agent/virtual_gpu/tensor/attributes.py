"""Patches `torch.Tensor` and its storage, so that Python sees our CPU tensors as CUDA ones."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.types import Device

from oomcast.agent import collector, patching, standby
from oomcast.agent.virtual_gpu import torch_private
from oomcast.agent.virtual_gpu.cuda.streams import Stream
from oomcast.agent.virtual_gpu.dispatch import contents
from oomcast.agent.virtual_gpu.dispatch.inputs import CPU, index_of
from oomcast.agent.virtual_gpu.machine import machine
from oomcast.agent.virtual_gpu.tensor import moves, storage_info
from oomcast.agent.virtual_gpu.tensor.storage_info import (
    INVENTED,
    StorageInfo,
    gpu_of,
    info_of,
    set_info,
)
from oomcast.agent.virtual_gpu.thread_state import HOST, placing

# Tensors by device and dtype: each group's part of every list, and its indices in the lists.
Groups = dict[tuple[torch.device, torch.dtype], tuple[list[list[torch.Tensor]], list[int]]]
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
        patching.replace(torch.Tensor, name, member)
    patching.wrap(torch.Tensor, "type")(_type)
    patching.wrap(torch.Tensor, "_make_wrapper_subclass")(_make_wrapper)
    patching.wrap(torch.nn.Parameter, "__new__")(_new_parameter)
    patching.wrap(torch.nn.Module, "register_parameter")(_register_parameter)
    machine.when_initialized(collector.imports_are_over)
    patching.wrap(torch.UntypedStorage, "resize_")(_resize_storage)
    patching.wrap(torch.UntypedStorage, "clone")(_clone_storage)
    for name in ("size", "nbytes"):
        patching.wrap(torch.UntypedStorage, name)(_storage_size)
    torch_private.replace_native("_group_tensors_by_device_and_dtype", _group)
    patching.wrap(torch, "set_default_tensor_type")(_set_default_type)
    for name, dtype in LEGACY_TYPES.items():
        legacy = _LegacyTensorType(f"{name}Tensor", (), {"dtype": dtype, "is_cuda": True})
        patching.replace(torch.cuda, f"{name}Tensor", legacy, create=True)


def _device(tensor: torch.Tensor) -> torch.device:
    with torch_private.without_function_mode():
        info = storage_info.peek(tensor) or info_of(tensor)
        if info is None or info.gpu == HOST:
            return torch_private.native_device(tensor)
        return _cuda_device(info.gpu)


def _record_stream(tensor: torch.Tensor, stream: Stream) -> None:
    info = info_of(tensor)
    if info is not None and info.allocation is not None:
        machine.record_stream(info.allocation, stream.stream_id)


def _pin(tensor: torch.Tensor, device: Device = None) -> torch.Tensor:
    """Mark a tensor as pinned. Really pinning it would need a CUDA driver."""
    storage = tensor.untyped_storage()
    vars(storage)["pinned"] = True
    torch_private.keep_attributes(storage)
    return tensor


class _LegacyTensorType(type):
    """The metaclass of `torch.cuda.FloatTensor` and the like, which a CPU build cannot make."""

    dtype: torch.dtype

    def __call__(cls, *args: Any, device: Device = "cuda") -> torch.Tensor:
        if args and not isinstance(args[0], (int, torch.Size)):
            return torch.tensor(args[0], dtype=cls.dtype).to(device)
        return torch.empty(*args or (0,), dtype=cls.dtype, device=device)

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, torch.Tensor) and value.is_cuda and value.dtype is cls.dtype


def _resolve_type_name(kind: object) -> object:
    """Turn a name such as "torch.cuda.FloatTensor" into its class. Anything else is unchanged."""
    if isinstance(kind, str) and kind.startswith("torch.cuda."):
        return getattr(torch.cuda, kind.rpartition(".")[2])
    return kind


def _set_default_type(original: Callable[..., None], kind: object) -> None:
    kind = _resolve_type_name(kind)
    torch.set_default_device("cuda" if isinstance(kind, _LegacyTensorType) else None)
    if isinstance(kind, _LegacyTensorType):
        torch.set_default_dtype(kind.dtype)
    else:
        original(kind)


def _type(
    original: Callable[..., object],
    tensor: torch.Tensor,
    dtype: object = None,
    *args: object,
    **kwargs: object,
) -> object:
    """`Tensor.type`, which either names a tensor's legacy type or converts to one."""
    if dtype is None:
        name = str(original(tensor))
        return name if gpu_of(tensor) == HOST else name.replace("torch.", "torch.cuda.")
    dtype = _resolve_type_name(dtype)
    if isinstance(dtype, _LegacyTensorType):
        return tensor.to(tensor.device if tensor.is_cuda else "cuda", dtype.dtype)
    if isinstance(dtype, torch.dtype):
        return original(tensor, dtype, *args, **kwargs)
    return original(tensor.cpu(), dtype, *args, **kwargs)


def _make_wrapper(
    original: Callable[..., torch.Tensor], *args: object, **kwargs: Any
) -> torch.Tensor:
    """Make a wrapper subclass, such as DTensor, on the CPU and mark it with its GPU.

    With "cuda" as its true device, it would abort autograd.
    """
    gpu = index_of(moves.as_device(kwargs.get("device") or CPU))
    if gpu < 0:
        return original(*args, **kwargs)
    with torch_private.without_function_mode():
        wrapper = original(*args, **{**kwargs, "device": CPU})
        set_info(torch_private.storage_of(wrapper), StorageInfo(gpu))
    return wrapper


def _new_parameter(
    original: Callable[..., torch.Tensor], *args: object, **kwargs: object
) -> torch.Tensor:
    """Make each new weight fake from the start, so that initialising it costs nothing."""
    collector.imports_are_over()
    standby.copy_now()
    machine.weights_changed()
    parameter = original(*args, **kwargs)
    with torch_private.without_function_mode(), torch_private.without_dispatch_mode():
        plain = not hasattr(parameter, "__tensor_flatten__") and not parameter.is_meta
        if plain and not machine.compute:
            contents.fake_weight(parameter)
    return parameter


def _register_parameter(original: Callable[..., None], *args: object, **kwargs: object) -> None:
    machine.weights_changed()
    original(*args, **kwargs)


def _resize_storage(
    original: Callable[..., torch.UntypedStorage], storage: torch.UntypedStorage, size: int
) -> torch.UntypedStorage:
    """`UntypedStorage.resize_`, by which FSDP frees and regains its gathered weights.

    A storage that lies in the arena keeps its addresses when it shrinks. Only the size that it
    reports and is charged for changes.
    """
    info = getattr(storage, "info", None)
    if info is None and storage.resizable():
        return original(storage, size)
    if info is None:
        info = set_info(storage, StorageInfo(HOST))
    if size != storage.nbytes():
        last = info.allocation
        info.charge(size, "resize_", last.shape if last else ())
    physical = torch_private.native_size(storage)
    if size > physical and not storage.resizable():
        larger = storage_info.fake_storage(size, info) if info.fake else torch.UntypedStorage(size)
        vars(larger).pop("info", None)
        torch_private.swap_memory(storage, larger)
    elif size > physical or (machine.compute and storage.resizable()):
        original(storage, size)
    info.size = size
    return storage


def _storage_size(original: Callable[..., int], storage: torch.UntypedStorage) -> int:
    info = getattr(storage, "info", None)
    return int(original(storage) if info is None or info.size is None else info.size)


def _clone_storage(
    original: Callable[..., torch.UntypedStorage], storage: torch.UntypedStorage
) -> torch.UntypedStorage:
    """`UntypedStorage.clone`, which `copy.deepcopy` uses. The copy stays on the same GPU."""
    source = getattr(storage, "info", None)
    if source is None:
        return original(storage)
    info = StorageInfo(source.gpu, INVENTED if source.fake else source.trust)
    info.charge(storage.nbytes(), "clone")
    if source.fake:
        return storage_info.fake_storage(storage.nbytes(), info)
    with torch_private.without_dispatch_mode(), placing(HOST):
        copy = original(storage)
    set_info(copy, info)
    return copy


def _group(lists: Sequence[Sequence[torch.Tensor]], with_indices: bool = False) -> Groups:
    """Group parallel lists of tensors by virtual device and dtype, for `foreach` optimizers.

    PyTorch's own would file them all under the CPU, and optimizers move their scalars to the device
    that each group is filed under.
    """
    groups: dict[tuple[torch.device, torch.dtype], list[int]] = collections.defaultdict(list)
    for index, tensor in enumerate(lists[0]):
        groups[tensor.device, tensor.dtype].append(index)
    return {
        key: (
            [[tensors[index] for index in indices] if tensors else [] for tensors in lists],
            indices if with_indices else [],
        )
        for key, indices in groups.items()
    }
