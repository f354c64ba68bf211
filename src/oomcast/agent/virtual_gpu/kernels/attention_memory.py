"""What each fused attention kernel allocates, from its source and from recordings on Hopper.

Queries, keys and values are (batch, heads, length, head size). `sums` are the float32 figures that
a kernel keeps for each query, such as the log-sum-exp of its scores.
"""

from __future__ import annotations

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


class KernelMemory(NamedTuple):
    """The allocations of one pass of a kernel, in the order in which they are made."""

    before: list[Temporary]  # allocated ahead of the results; in forward, kept for backward
    results: list[Layout]
    kept: list[Temporary]  # in forward, kept for backward; in backward, freed at once
    transient: list[Temporary]  # allocated last, and freed before the kernel returns


def forward(
    kernel: FusedKernel, query: torch.Tensor, value: torch.Tensor, needs_grad: bool
) -> KernelMemory:
    batch, heads, length, _ = query.shape
    shape, rows = (batch, heads, length, value.shape[-1]), batch * heads
    if kernel == "efficient":
        sums = [rounded(_padded_rows, rows, length, 32, 1)] if needs_grad else []
        return KernelMemory([], [_heads_inside(shape, query.dtype)], sums, [])
    result = _like(query) if query.shape == shape else _heads_inside(shape, query.dtype)
    sums = [Temporary(4 * rows * length)]
    if kernel == "flash":
        return KernelMemory([], [result], [*sums, SCALAR, SCALAR], [])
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
        width = -(-size // 32) * 32 if size <= 192 else 256
        padded = [rounded(_padded_rows, rows, length, 128, each) for each in (1, width)]
        return KernelMemory(copy, list(map(_like, inputs)), [], [*padded, *repeated])
    results = [_heads_inside(tensor.shape, tensor.dtype) for tensor in inputs]
    product = [Temporary(4 * gradient.numel())] * _wide_copies(query.dtype, size)
    return KernelMemory(copy, results, product, [sums, rounded(_tiles, rows, length, size)])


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


def _tiles(rows: int, length: int, size: int) -> int:
    """The bytes of the efficient kernel's accumulator for the query's gradient."""
    return rows * -(-length // TILE) * -(-size // TILE) * (4 * TILE * TILE + 16)


def _like(tensor: torch.Tensor) -> Layout:
    """The layout that `torch.empty_like` would give."""
    twin = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
    return Layout.of(torch.empty_like(twin))


def _heads_inside(shape: Sequence[int], dtype: torch.dtype) -> Layout:
    """A layout of (batch, heads, length, size) that is stored as (batch, length, heads, size)."""
    batch, heads, length, size = shape
    dense = Layout.dense((batch, length, heads, size), dtype)
    return dense._replace(shape=tuple(shape), stride=tuple(dense.stride[i] for i in (0, 2, 1, 3)))
