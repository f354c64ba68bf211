"""What makes a CPU tensor a GPU tensor: a `StorageInfo` on its storage.

A storage with no `StorageInfo` is on the host, and its contents are real.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch

from oomcast.agent.virtual_gpu import call_sites, host_memory, torch_private
from oomcast.agent.virtual_gpu.journal import Allocation, Formula
from oomcast.agent.virtual_gpu.machine import machine
from oomcast.agent.virtual_gpu.tensor import arena
from oomcast.agent.virtual_gpu.thread_state import HOST, tls
from oomcast.agent.virtual_gpu.torch_private import storage_of
from oomcast.common.allocator.blocks import Block


class Trust(enum.IntEnum):
    """How far a tensor's values can be trusted. A result is as bad as the worst of its inputs."""

    KNOWN = 0  # They are what a real run would have.
    ASSUMED = 1  # They follow a stated rule, such as even routing or a finite loss.
    INVENTED = 2  # They are placeholders.


KNOWN, ASSUMED, INVENTED = Trust.KNOWN, Trust.ASSUMED, Trust.INVENTED

# An invented tensor up to this size has placeholder contents, so that tiny operators can run.
MAX_PLACEHOLDER_ELEMENTS = 64


class Layout(NamedTuple):
    """All that is needed to make a tensor, other than its values and its device."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    size: int  # of the storage, in bytes
    elements: int

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Layout:
        size = storage_of(tensor).nbytes()
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype, size, tensor.numel())

    @classmethod
    def dense(cls, shape: Iterable[int], dtype: torch.dtype) -> Layout:
        """The layout of a contiguous tensor."""
        shape = tuple(shape)
        strides: list[int] = []
        elements = 1
        for extent in reversed(shape):
            strides.insert(0, max(elements, 1))
            elements *= extent
        return cls(shape, tuple(strides), dtype, elements * dtype.itemsize, elements)


class StorageInfo:
    """Says which device a storage is on and whether its values are real, and owns its memory.

    Views share their storage, and so share this. When the last of them dies, so does this object,
    and that is the moment at which the GPU's memory is freed.
    """

    __slots__ = (
        "__weakref__",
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
    )

    def __init__(self, gpu: int, trust: Trust = KNOWN, fake: bool = False) -> None:
        self.gpu = gpu  # or HOST
        self.trust = trust
        self.fake = fake  # Its pages are never touched, and every element counts as `fill`.
        self.fill: float = 1
        self.blank = False  # It came from `torch.empty`, and nothing has been written yet.
        self.allocation: Allocation | None = None  # its entry in the journal
        self.block: Block | None = None  # its block in the machine's allocator
        self.ram = 0  # the bytes that it counts for in host memory
        self.range: tuple[int, int] | None = None  # its address and size class in the arena
        self.size: int | None = None  # the size to report, after a resize that kept the memory

    def charge(
        self,
        size: int,
        op: str,
        shape: tuple[int, ...] = (),
        dtype: torch.dtype | None = None,
        formula: Formula | None = None,
    ) -> None:
        """Allocate `size` bytes on this storage's device, on behalf of the operator `op`.

        Any memory that it already had is freed afterwards, in the order of a real resize.
        """
        allocation = block = None
        gpu = self.gpu
        if gpu != HOST and (size or formula):
            journal = machine.journal
            site, module = call_sites.origin(journal.module)
            allocation = Allocation(
                gpu,
                size,
                tls.streams.get(gpu, 0),
                op,
                shape,
                _NAMES[dtype],
                site,
                module,
                journal.phase,
                formula,
            )
            block = machine.allocate(allocation)
        elif gpu == HOST and (size >= host_memory.MIN_COUNTED_BYTES or self.ram):
            host_memory.ram.give(self.ram)
            self.ram = host_memory.ram.take(size, op)
        if self.allocation is not None:
            machine.free(self.allocation, self.block)
        self.allocation, self.block = allocation, block

    def take_over(self, other: StorageInfo) -> None:
        """Take the memory of `other` without a new allocation, as an in-place operator would."""
        self.allocation, self.block = other.allocation, other.block
        self.ram, other.ram = other.ram, 0
        other.allocation = other.block = None

    def __del__(
        self,
        free: Callable[[Allocation, Block | None], None] = machine.free,
        give: Callable[[int, int], None] = arena.give,
        ram: host_memory.HostMemoryCounter = host_memory.ram,
    ) -> None:
        """Free the memory. The defaults stay reachable while the interpreter shuts down."""
        if self.ram:
            ram.give(self.ram)
        if self.allocation is not None:
            free(self.allocation, self.block)
        if self.range is not None:
            give(*self.range)


class _Names(dict[torch.dtype | None, str]):
    """A cache of each dtype's short name, such as "float32"."""

    def __missing__(self, dtype: torch.dtype | None) -> str:
        self[dtype] = str(dtype or "").removeprefix("torch.")
        return self[dtype]


_NAMES = _Names()


def set_info(storage: torch.UntypedStorage, info: StorageInfo) -> StorageInfo:
    """Put `info` on a storage, where it lives exactly as long as the storage does."""
    storage.info = info  # type: ignore[attr-defined]
    torch_private.keep_attributes(storage)
    return info


def peek(tensor: torch.Tensor) -> StorageInfo | None:
    """A faster `info_of`, for plain tensors. The function mode must be off."""
    try:
        return getattr(storage_of(tensor), "info", None)
    except (RuntimeError, NotImplementedError):  # sparse tensors have no storage
        return None


def info_of(tensor: torch.Tensor) -> StorageInfo | None:
    """A tensor's `StorageInfo`, or None if it is an ordinary tensor on the host."""
    with torch_private.without_function_mode():
        info = peek(tensor)
        if info is None and hasattr(tensor, "__tensor_flatten__"):  # a wrapper, such as DTensor
            return info_of(getattr(tensor, tensor.__tensor_flatten__()[0][0]))
        return info


def gpu_of(tensor: torch.Tensor) -> int:
    """The index of the GPU that a tensor is on, or `HOST`."""
    info = info_of(tensor)
    return HOST if info is None else info.gpu


def is_fake(tensor: torch.Tensor) -> bool:
    info = info_of(tensor)
    return info is not None and info.fake


def tensors_in(values: Iterable[object]) -> list[torch.Tensor]:
    """The tensors among an operator's arguments or results, in order.

    It runs for every operator, so unlike `pytree` it looks only into lists and tuples.
    """
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)) and value and type(value[0]) is not int:
            found += tensors_in(value)
    return found


def attach(tensor: torch.Tensor, gpu: int, trust: Trust, op: str) -> StorageInfo:
    """Put a tensor that was really computed on a GPU, unless its storage is already placed."""
    storage = storage_of(tensor)
    info: StorageInfo | None = getattr(storage, "info", None)
    if info is None:
        info = StorageInfo(gpu, trust)
        info.charge(storage.nbytes(), op, tuple(tensor.shape), tensor.dtype)
        set_info(storage, info)
    return info


def fake_storage(size: int, info: StorageInfo) -> torch.UntypedStorage:
    """A storage in the arena that carries `info`. The caller charges for it."""
    info.range, info.fake = arena.take(size), True
    storage = torch_private.storage_at(info.range[0], size)
    set_info(storage, info)
    return storage


def make_fake(layout: Layout, info: StorageInfo, fill: float | None = None) -> torch.Tensor:
    """A tensor with no real values that carries `info`.

    The caller charges for it, and must have switched both modes off.
    """
    shape, stride, dtype, size, elements = layout
    if fill is not None:
        info.fill = fill
    elif not dtype.is_floating_point:
        info.fill = 0  # valid as an index
    if elements > MAX_PLACEHOLDER_ELEMENTS:
        return torch.empty(0, dtype=dtype).set_(fake_storage(size, info), 0, shape, stride)
    tensor = torch.empty_strided(shape, stride, dtype=dtype).fill_(info.fill)
    set_info(storage_of(tensor), info)
    return tensor


def make(layout: Layout, gpu: int, op: str, formula: Formula | None = None) -> torch.Tensor:
    """Allocate a tensor on a GPU, as a weight or as the result of a kernel that we model.

    It is fake, except in compute mode, where the caller must fill it.
    """
    with torch_private.without_function_mode(), torch_private.without_dispatch_mode():
        info = StorageInfo(gpu, KNOWN if machine.compute else INVENTED)
        info.charge(layout.size, op, layout.shape, layout.dtype, formula)
        if not machine.compute:
            return make_fake(layout, info)
        tensor = torch.empty_strided(layout.shape, layout.stride, dtype=layout.dtype)
        set_info(storage_of(tensor), info)
        return tensor


def scratch(gpu: int, size: int, op: str, formula: Formula | None = None) -> StorageInfo:
    """Allocate memory that has no tensor. It is freed when the returned object is dropped."""
    info = StorageInfo(gpu)
    info.charge(size, op, formula=formula)
    return info


def mark_unknown(tensor: torch.Tensor, trust: Trust = INVENTED) -> None:
    """Record that a skipped operator has written to this tensor. The modes must be off."""
    storage = storage_of(tensor)
    info = getattr(storage, "info", None)
    if info is None:
        info = set_info(storage, StorageInfo(HOST))
        info.charge(storage.nbytes(), "empty")
    if not info.fake and storage.nbytes() > MAX_PLACEHOLDER_ELEMENTS * tensor.element_size():
        info.fake = True
    elif info.blank and not info.fake and tensor.dtype.is_floating_point:
        tensor.detach().fill_(1)
    info.trust = trust
    info.blank = False
    info.fill = 1 if tensor.dtype.is_floating_point else 0


def written_natively(values: Iterable[object]) -> None:
    """Record that a native kernel, which we skipped, would have filled these tensors.

    We cannot tell its inputs from its outputs, so those that are still uninitialised count.
    """
    with torch_private.without_function_mode(), torch_private.without_dispatch_mode():
        for tensor in tensors_in(values):
            info = peek(tensor)
            if info is not None and info.blank:
                mark_unknown(tensor)
            elif tensor.dtype in (torch.int32, torch.int64):  # It may be an output all the same.
                machine.note_misled()
