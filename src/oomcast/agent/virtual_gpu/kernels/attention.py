"""`scaled_dot_product_attention` on the virtual GPU."""

from __future__ import annotations

import functools
from typing import Any

import torch

from oomcast.agent.virtual_gpu.cuda import generators
from oomcast.agent.virtual_gpu.dispatch import results
from oomcast.agent.virtual_gpu.kernels import attention_memory
from oomcast.agent.virtual_gpu.kernels.attention_choice import Call, choose
from oomcast.agent.virtual_gpu.kernels.temporaries import Temporary
from oomcast.agent.virtual_gpu.machine import machine
from oomcast.agent.virtual_gpu.tensor import storage_info
from oomcast.agent.virtual_gpu.tensor.storage_info import Layout, gpu_of
from oomcast.agent.virtual_gpu.thread_state import modes_disabled

aten = torch.ops.aten
MASK_ALIGNMENT = 8


def scaled_dot_product(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    if not query.dtype == key.dtype == value.dtype:
        raise RuntimeError("Expected query, key, and value to have the same dtype")
    call = Call(query, key, value, attn_mask, dropout_p, is_causal)
    kernel = choose(call)
    machine.attention_kernels.add(kernel)
    mask = attn_mask
    if mask is not None and mask.dtype is torch.bool:
        mask = _additive(mask, query.dtype)
    if kernel == "math":
        return _math(query, key, value, mask, dropout_p, is_causal, scale)
    if kernel == "efficient" and mask is not None:
        mask = _aligned(mask)
    return fused(kernel, query, key, value, mask, dropout_p, is_causal, scale)


def fused(kernel: str, query: Any, key: Any, value: Any, mask: Any, *options: Any) -> Any:
    """`options` are the dropout, whether it is causal, and the scale."""
    needs_grad = Call(query, key, value, mask, 0, False).needs_grad
    return _Fused.apply(query, key, value, mask, kernel, needs_grad, options)


def _additive(mask: Any, dtype: Any) -> Any:
    gpu = gpu_of(mask)
    scalars = results.hold([Temporary(8), Temporary(8)], gpu, "attention_mask")
    additive = storage_info.make(Layout.dense(mask.shape, dtype), gpu, "attention_mask")
    del scalars
    if machine.compute:
        with modes_disabled():
            additive.fill_(-torch.inf).masked_fill_(mask, 0)
    return additive


def _aligned(mask: Any) -> Any:
    """The efficient kernel reads rows that start at a multiple of eight, or else a copy."""
    *leading, length = mask.shape
    rows = mask.numel() // length
    formula = _padded_mask, (rows, length, mask.element_size())
    if not _padded_mask(*formula[1]) or mask.requires_grad:
        return mask
    layout = Layout.dense((*leading, length + -length % MASK_ALIGNMENT), mask.dtype)
    padded = storage_info.make(layout, gpu_of(mask), "attention_mask", formula)[..., :length]
    if machine.compute:
        with modes_disabled():
            padded.copy_(mask)
    return padded


def _padded_mask(rows: int, length: int, element: int) -> int:
    return rows * (length + -length % MASK_ALIGNMENT) * element if length % MASK_ALIGNMENT else 0


def _math(
    query: Any, key: Any, value: Any, mask: Any, dropout: float, causal: bool, scale: float | None
) -> Any:
    """As `_scaled_dot_product_attention_math` does it when no mode is looking."""
    dtype, root = query.dtype, (query.shape[-1] ** -0.5 if scale is None else scale) ** 0.5
    if dtype.itemsize < 4 and torch.__version__ >= (2, 5):
        query, key, value = query.float(), key.float(), value.float()
    scaled = query * root
    if causal:
        shape = query.shape[-2], key.shape[-2]
        mask = _additive(query.new_ones(shape, dtype=torch.bool).tril(), query.dtype)
    if query.dim() > 2 and query.shape[-3] != key.shape[-3] != 1:
        repeats = query.shape[-3] // key.shape[-3]
        key, value = key.repeat_interleave(repeats, -3), value.repeat_interleave(repeats, -3)
    scores = scaled @ (key.transpose(-2, -1) * root)
    if mask is not None:
        scores.add_(mask)
    scores = getattr(aten, "_safe_softmax", aten.softmax)(scores, -1)
    if dropout:
        scores = torch.dropout(scores, dropout, True)
    weights = scores.to(dtype)  # returned too, and dropped by the caller
    result = (scores @ value).to(dtype)
    del weights
    return result


def _reference(query: Any, key: Any, value: Any, mask: Any, options: Any) -> Any:
    dropout, causal, scale = options
    if query.shape[1] != key.shape[1]:
        repeats = query.shape[1] // key.shape[1]
        key, value = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
    return aten._scaled_dot_product_attention_math(
        query, key, value, mask, dropout, causal, scale=scale
    )[0]


def _tensors(temporaries: list[Temporary], gpu: int, name: str) -> list[Any]:
    return [
        storage_info.make(Layout.dense([t.size], torch.uint8), gpu, name, t.formula)
        for t in temporaries
    ]


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, *inputs: Any) -> Any:
        query, key, value, mask, kernel, needs_grad, options = inputs
        gpu, name = gpu_of(query), f"{kernel}_attention"
        with modes_disabled():
            needs = attention_memory.forward(kernel, query, value, needs_grad)
        kept = _tensors(needs.before, gpu, name)
        result = storage_info.make(needs.results[0], gpu, name)
        kept += _tensors(needs.kept, gpu, name)
        results.hold(needs.transient, gpu, name)
        if machine.compute:
            with modes_disabled(), generators.drawing_on(gpu):
                context.random = torch.default_generator.get_state()
                result.copy_(_reference(query, key, value, mask, options))
        context.save_for_backward(mask, key, query, value, result, *kept)
        context.kernel, context.options = kernel, options
        return result

    @staticmethod
    def backward(context: Any, gradient: Any) -> Any:
        mask, key, query, value, *_kept = context.saved_tensors
        gpu, name = gpu_of(query), f"{context.kernel}_attention_backward"
        with modes_disabled():
            needs = attention_memory.backward(context.kernel, query, key, value, gradient)
        held = results.hold(needs.before, gpu, name)
        layouts = needs.results
        if context.needs_input_grad[3]:  # one for each head, which autograd then sums
            layouts = [*layouts, Layout.dense((*query.shape[:3], key.shape[2]), mask.dtype)]
        gradients = list(map(functools.partial(storage_info.make, gpu=gpu, op=name), layouts))
        results.hold(needs.kept, gpu, name)
        results.hold(needs.transient, gpu, name)
        del held
        if machine.compute:
            _differentiate(context, [query, key, value, mask], gradient, gradients)
        return (*gradients, *[None] * (7 - len(gradients)))


def _differentiate(context: Any, inputs: list[Any], gradient: Any, gradients: list[Any]) -> None:
    with modes_disabled():
        host = torch.default_generator.get_state()
        torch.default_generator.set_state(context.random)
        for index, like in enumerate(gradients):
            inputs[index] = inputs[index].detach().expand(like.shape).requires_grad_()
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(_same, _same):
            result = _reference(inputs[0], inputs[1], inputs[2], inputs[3], context.options)
        torch.default_generator.set_state(host)
        computed = torch.autograd.grad(result, inputs[: len(gradients)], gradient)
        for target, source in zip(gradients, computed, strict=True):
            target.copy_(source)


def _same(tensor: Any) -> Any:
    return tensor
