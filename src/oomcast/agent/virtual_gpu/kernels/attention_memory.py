"""What each fused attention kernel allocates, from its source and from recordings on Hopper.

Queries, keys and values are (batch, heads, length, head size). `sums` are the float32 figures that
a kernel keeps for each query, such as the log-sum-exp of its scores.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from oomcast.agent.virtual_gpu.kernels.attention_choice import FusedKernel
from oomcast.agent.virtual_gpu.kernels.temporaries import Temporary, rounded
from oomcast.agent.virtual_gpu.machine import machine
from oomcast.agent.virtual_gpu.tensor.storage_info import Layout

SCALAR = Temporary(8)  # such as the seed and the offset of dropout
# The efficient kernel sums the query's gradient in square tiles, each with a 16-byte lock.
TILE = 64
# For larger heads in half precision, the efficient kernel's float32 sums do not fit in registers.
MAX_REGISTER_HEAD = 128
MAX_KEY_BUFFERS = 200  # over all batch rows and heads (`attention_backward.cu`)


class KernelMemory(NamedTuple):
    """The allocations of one pass of a kernel, in the order in which they are made."""

    before: list[Temporary]  # allocated ahead of the results; in forward, kept for backward
    results: list[Layout]
    kept: list[Temporary]  # in forward, kept for backward; in backward, freed at once
    transient: list[Temporary]  # allocated last, and freed before the kernel returns


def forward(
    kernel: FusedKernel, query: torch.Tensor, value: torch.Tensor, needs_grad: bool, dropout: float
) -> KernelMemory:
    batch, heads, length, size = query.shape
    shape, rows = (batch, heads, length, value.shape[-1]), batch * heads
    if kernel == "efficient":
        sums = [rounded(_padded_rows, rows, length, 32, 1)] if needs_grad else []
        output = [Temporary(4 * math.prod(shape))] if _spills(value) else []
        return KernelMemory([], [_heads_inside(shape, query.dtype)], sums, output)
    result = _like(query) if query.shape == shape else _heads_inside(shape, query.dtype)
    sums = [Temporary(4 * rows * length)]
    if kernel == "flash":
        facts = (rows, length, value.shape[2], size, machine.gpu_spec.multiprocessors)
        widths = () if dropout else (1, _flash_width(size))
        partial = [rounded(_partial_results, *facts, width) for width in widths]
        return KernelMemory([], [result], [*sums, SCALAR, SCALAR], partial)
    return KernelMemory([SCALAR, SCALAR], [result], sums if needs_grad else [], [SCALAR])


def backward(
    kernel: FusedKernel,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    gradient: torch.Tensor,
) -> KernelMemory:
    batch, heads, length, size = query.shape
    rows, inputs = batch * heads, (query, key, value)
    sums = Temporary(4 * rows * length)
    repeated = [
        Temporary(tensor.numel() * heads // key.shape[1] * tensor.element_size())
        for tensor in (key, value)
        if heads != key.shape[1]
    ]
    if kernel == "cudnn":
        workspace = 4 * query.numel() + sums.size + sum(t.size for t in repeated) + 256
        return KernelMemory([], list(map(_like, inputs)), [], [Temporary(workspace)])
    packed = gradient.transpose(1, 2).is_contiguous()
    copy = [] if packed else [Temporary(gradient.numel() * gradient.element_size())]
    if kernel == "flash":
        widths = (1, _flash_width(size))
        padded = [rounded(_padded_rows, rows, length, 128, width) for width in widths]
        return KernelMemory(copy, list(map(_like, inputs)), [], [*padded, *repeated])
    results = [_heads_inside(tensor.shape, tensor.dtype) for tensor in inputs]
    product = [Temporary(4 * gradient.numel())] * _wide_copies(query.dtype, size)
    buffers = rounded(_workspace, rows, length, size, key.shape[2] * _spills(value))
    return KernelMemory(copy, results, product, [sums, buffers])


def _spills(value: torch.Tensor) -> bool:
    """Whether the efficient kernel keeps its float32 sums in buffers of their own."""
    return value.dtype is not torch.float32 and value.shape[-1] > MAX_REGISTER_HEAD


def _flash_width(size: int) -> int:
    """The head size that the flash kernel is compiled for."""
    return -(-size // 32) * 32 if size <= 192 else 256


def _partial_results(
    rows: int, queries: int, keys: int, size: int, multiprocessors: int, width: int
) -> int:
    """The bytes in which the flash kernel keeps one result for each part of the keys.

    It divides the keys when the queries alone would leave much of the GPU idle, into the fewest
    parts that use it nearly as well as any number would (`set_params_splitkv` in `flash_api.cpp`).
    """
    blocks, slots = rows * -(-queries // 64), 2 * multiprocessors
    if blocks >= 0.8 * slots:
        return 0
    key_blocks = -(-keys // (256 if size <= 64 else 128 if size <= 128 else 64))
    # Of the numbers of parts that give parts of one size, only the least is a candidate.
    counts = {-(-key_blocks // n): n for n in reversed(range(1, min(128, slots, key_blocks) + 1))}
    usage = {n: blocks * n / slots / math.ceil(blocks * n / slots) for n in counts.values()}
    parts = min(n for n, share in usage.items() if share >= 0.85 * max(usage.values()))
    return 4 * parts * rows * queries * width if parts > 1 else 0


def _wide_copies(dtype: torch.dtype, size: int) -> int:
    """How many float32 tensors it takes to multiply the output by its gradient, before the kernel.

    In half precision the efficient kernel does that itself, except on Volta with heads too large
    for its registers (`kKernelComputesDelta` in `kernel_backward.h`). Then both factors are cast.
    """
    if dtype is torch.float32:
        return 1
    return 3 if machine.gpu_spec.capability == (7, 0) and size > 128 else 0


def _padded_rows(rows: int, length: int, multiple: int, width: int) -> int:
    """The bytes of float32 (rows, length, width), with the length rounded up to a multiple."""
    return 4 * rows * -(-length // multiple) * multiple * width


def _workspace(rows: int, length: int, size: int, spilled_keys: int) -> int:
    """The bytes of the efficient kernel's accumulators for its gradients.

    The query's is always there. Those of the keys and values are there for each part of the keys
    that runs at once, if they do not fit in registers.
    """
    query = -(-length // TILE) * -(-size // TILE) * (4 * TILE * TILE + 16)
    parts = min(-(-spilled_keys // TILE), max(MAX_KEY_BUFFERS // rows, 1))
    return rows * (query + parts * 2 * 4 * TILE * -(-size // 128) * 128)


def _like(tensor: torch.Tensor) -> Layout:
    """The layout that `torch.empty_like` would give."""
    return _layout_like(tensor.shape, tensor.stride(), tensor.dtype)


@functools.lru_cache(maxsize=4096)
def _layout_like(shape: torch.Size, stride: tuple[int, ...], dtype: torch.dtype) -> Layout:
    twin = torch.empty_strided(shape, stride, dtype=dtype, device="meta")
    return Layout.of(torch.empty_like(twin))


def _heads_inside(shape: Sequence[int], dtype: torch.dtype) -> Layout:
    """A layout of (batch, heads, length, size) that is stored as (batch, length, heads, size)."""
    batch, heads, length, size = shape
    dense = Layout.dense((batch, length, heads, size), dtype)
    return dense._replace(shape=tuple(shape), stride=tuple(dense.stride[i] for i in (0, 2, 1, 3)))
