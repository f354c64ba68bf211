"""A GPU tensor is a CPU tensor with a tag on its storage. The tag's death is the free.

A storage with no tag is on the host, and its contents are real.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from oomcast.agent.virtual_gpu import call_sites, host_memory, torch_private
from oomcast.agent.virtual_gpu.journal import Allocation, Formula
from oomcast.agent.virtual_gpu.machine import machine
from oomcast.agent.virtual_gpu.tensor import arena
from oomcast.agent.virtual_gpu.thread_state import HOST, tls
from oomcast.agent.virtual_gpu.torch_private import storage_of

# How far contents can be trusted.
KNOWN = 0  # as in a real run
ASSUMED = 1  # by a stated rule, such as even routing or a finite loss
INVENTED = 2

PLACEHOLDER = 64  # elements up to which an invented tensor has contents, so that tiny ops can run


class Layout(NamedTuple):
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: Any
    size: int  # of the storage, in bytes
    elements: int

    @classmethod
    def of(cls, tensor: Any) -> Layout:
        size = storage_of(tensor).nbytes()
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype, size, tensor.numel())

    @classmethod
    def dense(cls, shape: Iterable[int], dtype: Any) -> Layout:
        shape, strides, elements = tuple(shape), list[int](), 1
        for extent in reversed(shape):
            strides.insert(0, max(elements, 1))
            elements *= extent
        return cls(shape, tuple(strides), dtype, elements * dtype.itemsize, elements)


class StorageInfo:
    """`hollow` pages are never touched, and count as being `fill` throughout."""

    __slots__ = (
        "allocation",
        "blank",
        "block",
        "fake",
        "fill",
        "gpu",
        "ram",
        "range",
        "size",
        "trust",
    )  # fmt: skip

    def __init__(self, gpu: int, trust: int = KNOWN, fake: bool = False) -> None:
        self.gpu, self.trust, self.fake = gpu, trust, fake
        self.blank = False  # nothing has been written yet
        self.fill: Any = 1
        self.allocation: Allocation | None = None
        self.block: Any = None
        self.ram = 0  # what it counts for on the host
        self.range: tuple[int, int] | None = None
        self.size: int | None = None  # after a resize that the storage itself could not follow

    def charge(
        self,
        size: int,
        op: str,
        shape: tuple[int, ...] = (),
        dtype: Any = None,
        formula: Formula | None = None,
    ) -> None:
        """A new allocation comes before the old one goes, as in a resize."""
        allocation = block = None
        gpu = self.gpu
        if gpu != HOST and (size or formula):
            journal = machine.journal
            site, module = call_sites.origin(journal.module)
            allocation = Allocation(
                gpu, size, tls.streams.get(gpu, 0), op, shape, _NAMES[dtype], site, module,
                journal.phase, formula,
            )  # fmt: skip
            block = machine.allocate(allocation)
        elif gpu == HOST and (size >= host_memory.SMALLEST or self.ram):
            host_memory.ram.give(self.ram)
            self.ram = host_memory.ram.take(size, op)
        if self.allocation is not None:
            machine.free(self.allocation, self.block)
        self.allocation, self.block = allocation, block

    def take_over(self, other: StorageInfo) -> None:
        self.allocation, self.block = other.allocation, other.block
        self.ram, other.ram = other.ram, 0
        other.allocation = other.block = None

    def __del__(
        self, free: Any = machine.free, give: Any = arena.give, ram: Any = host_memory.ram
    ) -> None:
        if self.ram:
            ram.give(self.ram)
        if self.allocation is not None:
            free(self.allocation, self.block)
        if self.range is not None:
            give(*self.range)


class _Names(dict[Any, str]):
    def __missing__(self, dtype: Any) -> str:
        self[dtype] = str(dtype or "").removeprefix("torch.")
        return self[dtype]


_NAMES = _Names()


def peek(tensor: Any) -> StorageInfo | None:
    """`tag_of`, for callers that have switched the function mode off."""
    try:
        return getattr(storage_of(tensor), "info", None)
    except (RuntimeError, NotImplementedError):  # sparse tensors have no storage
        return None


def info_of(tensor: Any) -> StorageInfo | None:
    with torch_private.without_function_mode():
        info = peek(tensor)
        if info is None and hasattr(tensor, "__tensor_flatten__"):  # a wrapper, such as DTensor
            return info_of(getattr(tensor, tensor.__tensor_flatten__()[0][0]))
        return info


def gpu_of(tensor: Any) -> int:
    info = info_of(tensor)
    return HOST if info is None else info.gpu


def is_fake(tensor: Any) -> bool:
    info = info_of(tensor)
    return info is not None and info.fake


def tensors_in(values: Iterable[Any]) -> list[Any]:
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)) and value and type(value[0]) is not int:
            found += tensors_in(value)
    return found


def attach(tensor: Any, gpu: int, trust: int, op: str) -> StorageInfo:
    """Tag and charge a tensor that was really computed."""
    storage = storage_of(tensor)
    info: StorageInfo | None = getattr(storage, "info", None)
    if info is None:
        info = StorageInfo(gpu, trust)
        info.charge(storage.nbytes(), op, tuple(tensor.shape), tensor.dtype)
        storage.info = info
    return info


def fake_storage(size: int, info: StorageInfo) -> Any:
    info.range, info.fake = arena.take(size), True
    storage = torch_private.storage_at(info.range[0], size)
    storage.info = info
    return storage


def make_fake(layout: Layout, info: StorageInfo, fill: Any = None) -> Any:
    """An uncharged tensor with no real contents. The modes must be off."""
    shape, stride, dtype, size, elements = layout
    if fill is not None:
        info.fill = fill
    elif not dtype.is_floating_point:
        info.fill = 0  # valid as an index
    if elements > PLACEHOLDER:
        return torch.empty(0, dtype=dtype).set_(fake_storage(size, info), 0, shape, stride)
    tensor = torch.empty_strided(shape, stride, dtype=dtype).fill_(info.fill)
    storage_of(tensor).info = info
    return tensor


def make(layout: Layout, gpu: int, op: str, formula: Formula | None = None) -> Any:
    """What a kernel of ours returns, or a weight: charged, and with contents only if computing."""
    with torch_private.without_function_mode(), torch_private.without_dispatch_mode():
        info = StorageInfo(gpu, KNOWN if machine.compute else INVENTED)
        info.charge(layout.size, op, layout.shape, layout.dtype, formula)
        if not machine.compute:
            return make_fake(layout, info)
        tensor = torch.empty_strided(layout.shape, layout.stride, dtype=layout.dtype)
        storage_of(tensor).info = info
        return tensor


def scratch(gpu: int, size: int, op: str, formula: Formula | None = None) -> StorageInfo:
    """Memory with no tensor, held for as long as the result is."""
    info = StorageInfo(gpu)
    info.charge(size, op, formula=formula)
    return info


def mark_unknown(tensor: Any, trust: int = INVENTED) -> None:
    """Something that was not computed has been written to it. The modes must be off."""
    storage = storage_of(tensor)
    info = getattr(storage, "info", None)
    if info is None:
        info = storage.info = StorageInfo(HOST)
        info.charge(storage.nbytes(), "empty")
    if not info.fake and storage.nbytes() > PLACEHOLDER * tensor.element_size():
        info.fake = True
    elif info.blank and not info.fake and tensor.dtype.is_floating_point:
        tensor.detach().fill_(1)
    info.trust, info.blank, info.fill = trust, False, int(tensor.dtype.is_floating_point)


def written_natively(values: Iterable[Any]) -> None:
    """Native code that was skipped would have filled whichever of these are still empty."""
    with torch_private.without_function_mode(), torch_private.without_dispatch_mode():
        for tensor in tensors_in(values):
            info = peek(tensor)
            if info is not None and info.blank:
                mark_unknown(tensor)
