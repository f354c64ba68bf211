"""Composite ops that PyTorch builds from other pieces when the tensor is on CUDA."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from oomcast.agent.virtual_gpu import torch_private
from oomcast.agent.virtual_gpu.dispatch import dispatch_mode
from oomcast.agent.virtual_gpu.kernels import attention
from oomcast.agent.virtual_gpu.machine import machine
from oomcast.agent.virtual_gpu.tensor import storage_info
from oomcast.agent.virtual_gpu.tensor.storage_info import Layout, gpu_of
from oomcast.agent.virtual_gpu.thread_state import HOST, modes_disabled, tls
from oomcast.agent.virtual_gpu.torch_private import decompose

aten = torch.ops.aten
FUSED_NORM_FROM = (2, 9)


def install() -> None:
    table: dict[Any, Callable[..., Any]] = {
        aten.dropout.default: _dropout,
        aten.softmax.int: functools.partial(_softmax, aten.softmax.int, aten._softmax),
        aten.log_softmax.int: functools.partial(_softmax, aten.log_softmax.int, aten._log_softmax),
        aten.ctc_loss.Tensor: _ctc_loss,
        aten.one_hot.default: _one_hot,
        aten.scaled_dot_product_attention.default: attention.scaled_dot_product,
    }
    if torch.__version__ >= FUSED_NORM_FROM:
        table[aten.rms_norm.default] = _rms_norm
    for op, function in table.items():
        dispatch_mode.COMPOSITES[op] = functools.partial(_on_cuda, op, function)
        torch_private.override(op, "AutogradCPU", dispatch_mode.COMPOSITES[op])


def _on_cuda(op: Any, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with torch_private.without_function_mode():
        if tls.modes_disabled or gpu_of(args[0]) == HOST or hasattr(args[0], "__tensor_flatten__"):
            return decompose(op, *args, **kwargs)
        return function(*args, **kwargs)


def _dropout(source: Any, share: float, train: bool) -> Any:
    """One fused kernel with a boolean mask, where the CPU multiplies by a mask of floats."""
    if train and 0 < share < 1 and source.numel():
        return aten.native_dropout(source, share, train)[0]
    return decompose(aten.dropout.default, source, share, train)


def _softmax(op: Any, kernel: Any, source: Any, dim: int, dtype: Any = None) -> Any:
    """From float16, CUDA writes float32 with no copy of the input."""
    if source.dtype is torch.float16 and dtype is torch.float32 and storage_info.is_fake(source):
        return kernel(source, dim, True)
    return decompose(op, source, dim, dtype)


def _one_hot(indices: Any, classes: int = -1) -> Any:
    """CUDA does not read the indices to check them. Routing masks are kept at any size."""
    if classes < 0:
        classes = int(indices.max()) + 1
    info = storage_info.info_of(indices)
    assert info is not None
    if info.fake:
        return storage_info.make(
            Layout.dense((*indices.shape, classes), torch.int64), info.gpu, "one_hot"
        )
    with modes_disabled():
        result = decompose(aten.one_hot.default, indices, classes)
        storage_info.attach(result, info.gpu, info.trust, "one_hot")
    return result


def _ctc_loss(scores: Any, targets: Any, lengths: Any, target_lengths: Any, *rest: Any) -> Any:
    """C++ would move the lengths to the GPU, had it known of one."""
    lengths, target_lengths = lengths.tolist(), target_lengths.tolist()
    return decompose(aten.ctc_loss.IntList, scores, targets, lengths, target_lengths, *rest)


def _rms_norm(source: Any, shape: Any, weight: Any = None, eps: Any = None) -> Any:
    if machine.compute or (weight is not None and weight.dtype is not source.dtype):
        return decompose(aten.rms_norm.default, source, shape, weight, eps)
    return _FusedNorm.apply(source.contiguous(), weight, len(shape))


class _FusedNorm(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, source: Any, weight: Any, dims: int) -> Any:
        gpu = gpu_of(source)
        result = storage_info.make(Layout.dense(source.shape, source.dtype), gpu, "rms_norm")
        scales = storage_info.make(
            Layout.dense(source.shape[:-dims], torch.float32), gpu, "rms_norm"
        )
        context.save_for_backward(source, weight, scales)
        return result

    @staticmethod
    def backward(context: Any, gradient: Any) -> Any:
        wanted = zip(context.saved_tensors[:2], context.needs_input_grad, strict=False)
        gpu, name = gpu_of(gradient), "rms_norm_backward"
        return (
            *(
                storage_info.make(Layout.dense(t.shape, t.dtype), gpu, name) if w else None
                for t, w in wanted
            ),
            None,
        )
