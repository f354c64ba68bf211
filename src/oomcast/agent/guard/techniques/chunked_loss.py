"""Cross-entropy over an output layer, computed a tile of logits at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional

from oomcast.agent.guard.state import autocast

TILE = 2**26  # logits held at once: 512 rows of a 128k vocabulary keep a GPU's matmul busy
_FP16_SCALE = 1024.0  # lifts small probabilities above fp16's underflow, as a loss scaler would


@dataclass(frozen=True)
class Head:
    """An output layer, and the elementwise steps that follow it, such as soft-capping."""

    weight: Any  # [vocabulary, hidden]
    bias: Any
    dtype: Any  # of the matrix product
    steps: tuple[Callable[[Any], Any], ...] = ()
    curved: bool = False  # some step is more than a cast
    tile: int = TILE

    def project(self, hidden: Any) -> Any:
        bias = None if self.bias is None else self.bias.to(self.dtype)
        return functional.linear(hidden.to(self.dtype), self.weight.to(self.dtype), bias)

    def finish(self, raw: Any) -> Any:
        for step in self.steps:
            raw = step(raw)
        return raw

    @property
    def trains(self) -> bool:
        return any(t is not None and t.requires_grad for t in (self.weight, self.bias))


def tiles(count: int, width: int, tile: int) -> Iterator[slice]:
    """Slices of `count` lines, each of at most `tile` elements at `width` a line."""
    size = max(1, tile // max(1, width))
    size = 1 << (size.bit_length() - 1)
    return (slice(start, start + size) for start in range(0, count, size))


def cross_entropy(
    hidden: Any,
    head: Head,
    target: Any,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Any:
    """As `functional.cross_entropy` on the logits of `hidden` [tokens, hidden], in fp32."""
    kept = target.ne(ignore_index).nonzero().squeeze(1)
    with autocast(hidden.device.type, None):
        losses = _TokenLosses.apply(
            hidden.index_select(0, kept),
            head.weight,
            head.bias,
            target.index_select(0, kept),
            head,
            label_smoothing,
        )
    if reduction == "none":
        return losses.new_zeros(target.shape).index_copy(0, kept, losses)
    return losses.sum() if reduction == "sum" else losses.mean()


class _TokenLosses(torch.autograd.Function):
    """With a frozen head, each token's gradient is made in forward, while its logits exist.

    A trained head makes its logits again in backward, a block of the vocabulary at a time, so
    that each block of the weight's gradient is one product and is never summed in half precision.
    """

    @staticmethod
    def forward(
        ctx: Any, hidden: Any, weight: Any, bias: Any, target: Any, head: Head, smoothing: float
    ) -> Any:
        at_once = ctx.needs_input_grad[0] and not any(ctx.needs_input_grad[1:3])
        matrix, offset = weight.to(head.dtype), None if bias is None else bias.to(head.dtype)
        losses = hidden.new_empty(len(target), dtype=torch.float32)
        totals = torch.empty_like(losses)  # log of the softmax's denominator
        slopes = torch.empty_like(hidden, dtype=head.dtype) if at_once else None
        scale = _FP16_SCALE if head.dtype == torch.float16 else 1.0
        for rows in tiles(len(target), len(weight), head.tile):
            raw = functional.linear(hidden[rows].to(head.dtype), matrix, offset)
            logits, pull_back = _finish(head, raw, at_once)
            column = target[rows, None]
            log_probs = torch.log_softmax(logits, 1, dtype=torch.float32)
            picked = log_probs.gather(1, column).squeeze(1)
            totals[rows] = logits.gather(1, column).squeeze(1) - picked
            losses[rows] = picked * (smoothing - 1)
            if smoothing:
                losses[rows] -= smoothing * log_probs.mean(1)
            del raw, logits
            if slopes is not None:
                slope = _less_target(log_probs.exp_(), column, 1.0, smoothing, len(weight))
                slopes[rows] = pull_back(slope if scale == 1 else slope.mul_(scale)) @ matrix
                del slope
            del log_probs, pull_back
        ctx.head, ctx.smoothing, ctx.scale, ctx.dtype = head, smoothing, scale, hidden.dtype
        ctx.save_for_backward(*([slopes] if at_once else [hidden, weight, bias, target, totals]))
        return losses

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Any) -> tuple[Any, ...]:
        saved = ctx.saved_tensors
        if len(saved) == 1:
            gradient = saved[0] * (upstream[:, None] / ctx.scale)
            return gradient.to(ctx.dtype), None, None, None, None, None
        with autocast(upstream.device.type, None):
            return *_backward_by_blocks(ctx, upstream, *saved), None, None, None


def _backward_by_blocks(
    ctx: Any, upstream: Any, hidden: Any, weight: Any, bias: Any, target: Any, totals: Any
) -> tuple[Any, Any, Any]:
    head, wanted = ctx.head, ctx.needs_input_grad
    inputs = hidden.to(head.dtype)
    to_hidden = torch.zeros_like(hidden, dtype=torch.float32) if wanted[0] else None
    to_weight = torch.empty_like(weight) if wanted[1] else None
    to_bias = torch.empty_like(bias) if wanted[2] else None
    for block in tiles(len(weight), max(len(target), weight.shape[1]), head.tile):
        matrix = weight[block].to(head.dtype)
        offset = None if bias is None else bias[block].to(head.dtype)
        logits, pull_back = _finish(head, functional.linear(inputs, matrix, offset), True)
        slope = (logits - totals[:, None]).exp_()
        del logits
        place = target[:, None] - block.start
        column = place.clamp(0, len(matrix) - 1)
        _less_target(slope, column, place == column, ctx.smoothing, len(weight))
        slope = pull_back(slope.mul_(upstream[:, None]))
        if to_hidden is not None:
            to_hidden += slope @ matrix
        if to_weight is not None:
            to_weight[block] = slope.T @ inputs
        if to_bias is not None:
            to_bias[block] = slope.sum(0)
        del slope, pull_back
    return None if to_hidden is None else to_hidden.to(hidden.dtype), to_weight, to_bias


def _finish(head: Head, raw: Any, differentiate: bool) -> tuple[Any, Callable[[Any], Any]]:
    """The logits, and what turns a gradient for them into one for `raw`."""
    if not head.curved:  # only upcasts, which the softmax does by itself
        return raw, lambda slope: slope.to(head.dtype)
    with torch.set_grad_enabled(differentiate):
        logits = head.finish(raw.requires_grad_(differentiate))
    return logits.detach(), lambda slope: torch.autograd.grad(logits, raw, slope.to(logits))[0]


def _less_target(probs: Any, column: Any, inside: Any, smoothing: float, vocabulary: int) -> Any:
    """Subtracts the smoothed one-hot target in place, which gives the loss's gradient."""
    if smoothing:
        probs.sub_(smoothing / vocabulary)
    return probs.scatter_add_(1, column, probs.new_full(column.shape, smoothing - 1) * inside)
