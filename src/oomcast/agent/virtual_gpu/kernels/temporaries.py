"""The memory that CUDA's kernels take for themselves, and give back before they return.

To model another kernel, write a function that lists its temporaries and add it to `_KERNELS`.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from oomcast.agent.virtual_gpu import torch_private
from oomcast.agent.virtual_gpu.journal import Formula
from oomcast.agent.virtual_gpu.kernels import reductions
from oomcast.agent.virtual_gpu.machine import machine
from oomcast.agent.virtual_gpu.torch_private import OpOverload

aten = torch.ops.aten
MIB = 2**20
# Recent releases share cuBLAS's workspace, so for them this is 1 MiB too much for each thread.
CUBLASLT_WORKSPACE = MIB
BLACKWELL_WORKSPACE_FROM = "2.11"  # the earliest release that can have pytorch#175344
MAX_UNSORTED_INDICES = 3072  # Up to this many, an embedding's gradient needs no sort.
ROWS_PER_PARTIAL_SUM = 10


class Temporary(NamedTuple):
    """One buffer of a kernel. `size` is in bytes, and `journal.Allocation` explains `formula`."""

    size: int
    formula: Formula | None = None
    shape: tuple[int, ...] = ()
    dtype: torch.dtype | None = None


Temporaries = tuple[Sequence[Temporary], Sequence[Temporary]]  # before the outputs, and after
# The model of one kernel. It gets the operator's arguments by name, and its outputs.
Kernel = Callable[[dict[str, Any], list[torch.Tensor]], Temporaries]


def temporaries(
    op: OpOverload, args: Sequence[object], kwargs: dict[str, object], outputs: list[torch.Tensor]
) -> Temporaries:
    """The buffers that an operator allocates before its outputs, and those after them."""
    kernel = _KERNELS.get(op.overloadpacket.__name__) if op.namespace == "aten" else None
    if kernel is None:
        return (), ()
    names = (argument.name for argument in torch_private.schema(op).arguments)
    return kernel(dict(zip(names, args, strict=False), **kwargs), outputs)


def rounded(function: Callable[..., int], *arguments: int) -> Temporary:
    """A buffer whose size is rounded or stepped, and so carries the formula that gives it."""
    return Temporary(function(*arguments), (function, arguments))


def blas_workspace() -> int:
    """The bytes that cuBLAS keeps for each thread and stream (`CublasHandlePool.cpp`)."""
    if parts := re.findall(r":(\d+):(\d+)", os.environ.get("CUBLAS_WORKSPACE_CONFIG", "")):
        return sum(int(size) * 1024 * int(count) for size, count in parts)
    gpu_spec = machine.gpu_spec
    if gpu_spec.vendor == "amd":
        return (128 if gpu_spec.capability >= (9, 4) else 32) * MIB
    generation = gpu_spec.capability[0]
    large = generation == 9 or (generation > 9 and torch.__version__ >= BLACKWELL_WORKSPACE_FROM)
    return 32 * MIB if large else 8 * MIB + 128 * 1024


def _like(tensor: torch.Tensor, dtype: torch.dtype | None = None) -> Temporary:
    dtype = dtype or tensor.dtype
    return Temporary(tensor.numel() * dtype.itemsize, None, tuple(tensor.shape), dtype)


def _contiguous_copies(*tensors: torch.Tensor) -> list[Temporary]:
    """The copies that `.contiguous()` would make of these tensors."""
    return [_like(tensor) for tensor in tensors if not tensor.is_contiguous()]


def _reduction(given: dict[str, Any], outputs: list[torch.Tensor]) -> Temporaries:
    """The temporaries of a reduction: a cast of its input and a staging buffer, each if needed."""
    source, dtype = given["self"], outputs[0].dtype
    widens = source.dtype in (torch.float16, torch.bfloat16) and dtype is torch.float32
    cast = [] if dtype is source.dtype or widens else [_like(source, dtype)]
    accumulator = max(dtype.itemsize, 4)
    staging = reductions.staging(source, given.get("dim"), accumulator)
    return (), [*cast, *(rounded(function, *arguments) for function, arguments in staging)]


def _softmax(given: dict[str, Any], outputs: list[torch.Tensor]) -> Temporaries:
    return (), _contiguous_copies(given["self"])


def _softmax_backward(given: dict[str, Any], outputs: list[torch.Tensor]) -> Temporaries:
    return (), [_like(given["output"])]  # the product of the gradient and the output


def _log_softmax_backward(given: dict[str, Any], outputs: list[torch.Tensor]) -> Temporaries:
    return (), _contiguous_copies(given["grad_output"], given["output"])


def _safe_softmax(given: dict[str, Any], outputs: list[torch.Tensor]) -> Temporaries:
    return [_like(outputs[0]), _like(outputs[0], torch.bool)], ()


def _logsumexp(given: dict[str, Any], outputs: list[torch.Tensor]) -> Temporaries:
    return (), [_like(outputs[0]), _like(given["self"])]


def _normalization(given: dict[str, Any], outputs: list[torch.Tensor]) -> Temporaries:
    return _contiguous_copies(given["input"]), ()


def _normalization_backward(given: dict[str, Any], outputs: list[torch.Tensor]) -> Temporaries:
    return _contiguous_copies(given["input"], given["grad_out"]), ()


def _matmul(given: dict[str, Any], outputs: list[torch.Tensor]) -> Temporaries:
    """The temporaries of a matrix product: a copy of each factor that cuBLAS cannot read.

    It reads only matrices that are stored by rows or by columns.
    """

    def readable(matrix: torch.Tensor) -> bool:
        (rows, columns), (down, across) = matrix.shape[-2:], matrix.stride()[-2:]
        by_rows = across == 1 and down >= columns
        return bool(by_rows or (down == 1 and across >= rows) or 1 in (rows, columns))

    factors = [value for value in given.values() if isinstance(value, torch.Tensor)][-2:]
    return (), [_like(matrix) for matrix in factors if not readable(matrix)]


def _index(given: dict[str, Any], outputs: list[torch.Tensor]) -> Temporaries:
    """The temporaries of indexing: copies of the broadcast indices, if their strides differ."""
    indices = [index for index in given["indices"] if index is not None]
    indices = torch.broadcast_tensors(*indices) if len(indices) > 1 else []
    strides_differ = len({index.stride() for index in indices}) > 1
    return (_contiguous_copies(*indices) if strides_differ else ()), ()


def _sort(given: dict[str, Any], outputs: list[torch.Tensor]) -> Temporaries:
    return (), [_like(output) for output in outputs]  # a radix sort's second buffers


def _masked_scatter(given: dict[str, Any], outputs: list[torch.Tensor]) -> Temporaries:
    target = given["self"]
    whole = given["mask"].shape == target.shape and given["mask"].is_contiguous()
    return (), [*([] if whole else [_like(target, torch.bool)]), _like(target, torch.int64)]


def _embedding_backward(given: dict[str, Any], outputs: list[torch.Tensor]) -> Temporaries:
    width, indices = given["grad_output"].shape[-1], given["indices"].numel()
    sums = rounded(_partial_sums, indices, given["num_weights"], width)
    return _contiguous_copies(given["grad_output"]), [rounded(_sorted_indices, indices), sums]


def _sorted_indices(indices: int) -> int:
    return 0 if indices <= MAX_UNSORTED_INDICES else 16 * indices


def _partial_sums(indices: int, rows: int, width: int) -> int:
    if indices <= MAX_UNSORTED_INDICES:
        return 0
    return (indices // ROWS_PER_PARTIAL_SUM + min(indices, rows)) * width * 4


_KERNELS: dict[str, Kernel] = {
    **dict.fromkeys(("sum", "mean", "nansum", "prod", "linalg_vector_norm"), _reduction),
    **dict.fromkeys(("mm", "addmm", "bmm", "baddbmm"), _matmul),
    **dict.fromkeys(("_softmax", "_log_softmax"), _softmax),
    **dict.fromkeys(("native_layer_norm", "_fused_rms_norm"), _normalization),
    "native_layer_norm_backward": _normalization_backward,
    "_softmax_backward_data": _softmax_backward,
    "_log_softmax_backward_data": _log_softmax_backward,
    "_safe_softmax": _safe_softmax,
    "logsumexp": _logsumexp,
    "index": _index,
    "sort": _sort,
    "masked_scatter": _masked_scatter,
    "embedding_dense_backward": _embedding_backward,
}


def _histogram(
    source: torch.Tensor, bins: int = 100, *limits: object, **named: object
) -> torch.Tensor:
    return source.new_empty(bins)


def _grouped_mm(
    left: torch.Tensor,
    right: torch.Tensor,
    offs: Any = None,
    bias: torch.Tensor | None = None,
    out: torch.dtype | None = None,
) -> torch.Tensor:
    groups = [len(offs if left.dim() == 2 else left)] if left.dim() == right.dim() else []
    return left.new_empty((*groups, left.shape[-2], right.shape[-1]), dtype=out or left.dtype)


# These give the outputs of operators whose meta kernel refuses what CUDA accepts.
SHAPES: dict[OpOverload, Callable[..., object]] = {aten.histc.default: _histogram}
if torch_private.aten_grouped_mm is not None:
    SHAPES[torch_private.aten_grouped_mm.default] = _grouped_mm
