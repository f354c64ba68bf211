"""Describes layers and their calls, so that those with equal descriptions may be compared.

Equal descriptions are never taken as proof. They only add to what a pass has shown by executing:
two layers that differ in a setting, such as a sliding window, may do the same for a short batch
and not for a long one.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Hashable, Iterable
from types import CodeType, FunctionType, MethodType
from typing import NamedTuple

import torch

from oomcast.agent import frames
from oomcast.agent.virtual_gpu import torch_private
from oomcast.agent.virtual_gpu.tensor import storage_info

_SETTINGS = frozenset((bool, int, float, str, type(None), torch.dtype))
_FUNCTIONS = frozenset((FunctionType, MethodType, functools.partial))
_is_position = functools.cache(re.compile("idx|index|layer_(id|num)").search)


class NotComparable(Exception):
    """A layer or a call may do more than its allocations show. The message says why."""


class Mode(NamedTuple):
    """What a call depends on besides its layer and its arguments."""

    records_graph: bool
    is_inference: bool
    in_backward: bool  # A reentrant checkpoint recomputes it.
    is_checkpointed: bool  # by one that is not reentrant, which holds its input and nothing else
    autocast: torch.dtype | None


def describe_layer(layer: torch.nn.Module) -> int:
    """Hash a layer's code, settings and weights, except for its position in the model.

    The function mode must be off.
    """
    parts: list[Hashable] = []
    for module in torch_private.modules_of(layer):
        if torch_private.has_hooks(module):
            raise NotComparable("it has hooks")
        parts.append(_library_code(type(module).forward))
        for name, value in vars(module).items():
            kind = type(value)
            if kind in _SETTINGS:
                if kind is not int or not _is_position(name):
                    parts.append(value)
            elif kind in _FUNCTIONS:
                parts.append(_library_code(value))
        for weight in torch_private.own_weights(module):
            if weight.requires_grad and torch_private.has_gradient_hooks(weight):
                raise NotComparable("its weights have hooks")
            info = storage_info.peek(weight)
            parts += (weight.shape, weight.dtype, weight.requires_grad, info and info.gpu)
    return hash(tuple(parts))


def trained_weights(layer: torch.nn.Module) -> list[torch.Tensor]:
    """Return the weights that need gradients. The function mode must be off."""
    weights = map(torch_private.own_weights, torch_private.modules_of(layer))
    return [weight for own in weights for weight in own if weight.requires_grad]


def describe_arguments(
    hidden: torch.Tensor, args: Iterable[object], kwargs: dict[str, object]
) -> Hashable:
    """Describe a call's arguments: its hidden states by their layout, and the rest as they are.

    The function mode must be off.
    """
    info = storage_info.peek(hidden)
    if type(hidden) is not torch.Tensor or info is None or info.allocation is None:
        raise NotComparable("its input is not on the GPU")
    layout = (hidden.shape, hidden.stride(), hidden.dtype, hidden.requires_grad, info.gpu)
    return layout, _shared(tuple(args)), tuple(kwargs), _shared(tuple(kwargs.values()))


def _shared(value: object) -> Hashable:
    """Describe an argument that each layer gets alike, such as a mask."""
    if type(value) in _SETTINGS:
        return value
    if type(value) is tuple:
        return tuple(map(_shared, value))
    if type(value) is torch.Tensor and not value.requires_grad:
        return value.data_ptr(), value.shape, value.stride(), value.dtype
    raise NotComparable(f"it takes a {type(value).__name__}, which it may change")


def _library_code(function: object) -> CodeType | None:
    while isinstance(function, functools.partial):
        function = function.func
    code: CodeType | None = getattr(function, "__code__", None)
    if code is not None and frames.is_users(code.co_filename):
        raise NotComparable("it runs the job's own code")
    return code
