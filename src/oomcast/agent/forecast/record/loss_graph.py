"""Tells from the autograd graph whether a loss is a marked tensor, with nothing added to it.

A mark is kept in the graph's own node, so it holds no tensor alive.
"""

from __future__ import annotations

import math
from collections.abc import Collection

import torch
from torch.autograd.graph import Node

from oomcast.agent.virtual_gpu import torch_private

_MARK = "oomcast.loss"
# Operators that pass a loss on: casts, copies, and the mean over `nn.DataParallel`'s replicas.
_PASSING = ("ToCopy", "Clone", "View", "Alias", "Unsqueeze", "Squeeze", "Mean")
# The packages whose own autograd functions only gather a model's output, or hook into backward.
_WRAPPERS = ("torch.", "deepspeed.", "oomcast.")


def mark(loss: object) -> None:
    if isinstance(loss, torch.Tensor) and loss.grad_fn is not None:
        loss.grad_fn.metadata[_MARK] = True  # type: ignore[index]


def is_marked(loss: torch.Tensor, factors: Collection[float]) -> bool:
    """Whether `loss` is a marked tensor, multiplied by nothing but one of these factors."""
    factor = _factor(loss.grad_fn)
    return factor is not None and any(math.isclose(factor, each) for each in factors)


def _factor(node: Node | None) -> float | None:
    """The number by which a node's output is a marked tensor's multiple, or None if it is not."""
    if node is None:
        return None
    if _MARK in node.metadata:  # type: ignore[operator]
        return 1.0
    inputs = [source for source, _ in node.next_functions if source is not None]
    if isinstance(node, torch.autograd.function.BackwardCFunction):
        if not type(node).__module__.startswith(_WRAPPERS):
            return None
        return next(filter(None, map(_factor, inputs)), None)
    name = node.name().partition("Backward")[0]
    if len(inputs) != 1 or name not in (*_PASSING, "Mul", "Div"):
        return None
    factor = _factor(inputs[0])
    if factor is None or name in _PASSING:
        return factor
    operand = torch_private.python_operand(node)
    if not operand:
        return None
    return factor * operand if name == "Mul" else factor / operand
