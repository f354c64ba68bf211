"""Lazy logits: an output layer's result that is never computed in full if only a loss reads it.

Between the output layer and the cross-entropy, a model usually slices, reshapes, casts or scales
its logits. `LazyLogits` notes those steps and does not run them, so the cross-entropy can be
replaced by the chunked one. Any other use computes the ordinary tensor.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from types import FrameType
from typing import Any

import torch
from torch.nn import functional

from oomcast.agent import frames, language
from oomcast.agent.guard import torch_private
from oomcast.agent.guard.state import UnsuitableError, autocast, autocast_dtype
from oomcast.agent.guard.techniques import chunked_loss
from oomcast.agent.guard.techniques.chunked_loss import Head, Transform
from oomcast.agent.guard.techniques.deferred import Deferred
from oomcast.common.errors import OomcastError
from oomcast.common.messages.text import text

# The torch functions that leave logits lazy.
_ELEMENTWISE = frozenset(
    {"mul", "__mul__", "__rmul__", "div", "true_divide", "__truediv__", "__div__", "tanh"}
)
_COPYING = frozenset({"contiguous", "clone", "detach"})
_CASTING = frozenset({"float", "to", "type"})
_RESHAPING = frozenset({"view", "reshape", "flatten", "__getitem__"})

_WRAPPERS = ("torch.", "deepspeed.")  # packages that hook every output of a model
_DISPATCHERS = ("torch._tensor", "torch.overrides")  # They only pass a call on.


@dataclasses.dataclass
class Family:
    """What is shared by the logits of one call of the output layer, and all derived from them."""

    version: int  # of the weight, at that call
    fused: bool = False  # A chunked loss has been computed from them.
    made: bool = False  # Some have been computed in full.


class LazyLogits(Deferred):
    """Stands for `head` applied to `hidden`: [..., vocabulary] from [..., hidden size].

    Logits that were derived from each other are computed together, so that views and changes in
    place behave as they do on ordinary tensors.
    """

    hidden: torch.Tensor  # It is deleted once the logits have been computed.
    head: Head
    family: Family
    _parent: LazyLogits | None = None
    _derive: Transform  # It makes these logits from the parent's.
    _children: list[weakref.ref[LazyLogits]]

    @classmethod
    def over(
        cls, hidden: torch.Tensor, head: Head, dtype: torch.dtype, family: Family | None = None
    ) -> LazyLogits:
        """The lazy logits of `hidden`, which start a new family unless one is given."""
        family = family or Family(torch_private.version(head.weight))
        compute = functools.partial(_compute, head, family)
        shape = (*hidden.shape[:-1], len(head.weight))
        logits = cls.of(compute, (hidden, head.weight, head.bias), shape, dtype)
        logits.hidden = hidden
        logits.head = head
        logits.family = family
        logits._children = []
        return logits

    def _make(self) -> None:
        if self._parent is None:
            super()._make()
        else:
            self._parent._make()

    def _fill(self, value: torch.Tensor) -> None:
        super()._fill(value)
        self.family.made = True
        self._parent = None
        vars(self).pop("hidden", None)
        for child in [ref() for ref in self._children]:
            if child is not None and not child.made:
                with torch.set_grad_enabled(child._node is not None):
                    child._fill(child._derive(value))

    @classmethod
    def _shortcut(
        cls, name: str, func: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> object:
        logits = args[0] if args else None
        if not isinstance(logits, LazyLogits) or logits.made or logits.adopted:
            return NotImplemented
        if func is functional.cross_entropy:
            return _cross_entropy(logits, *args[1:], **kwargs)
        if name in ("register_hook", "retain_grad") and logits.family.fused:
            return _late_hook(func, args, kwargs)
        if name == "argmax" and _over_vocabulary(logits, *args[1:], **kwargs):
            return logits._by_tiles(lambda tile: tile.argmax(-1), torch.long, logits.device)
        if name == "cpu" and not logits.requires_grad:
            return logits._by_tiles(lambda tile: tile, logits.dtype, "cpu", logits.shape[-1])
        rest = args[1:]  # The step must not keep these logits alive.
        return logits._follow(name, lambda tensor: func(tensor, *rest, **kwargs), rest, kwargs)

    def _follow(
        self, name: str, step: Transform, operands: Sequence[object], kwargs: Mapping[str, object]
    ) -> object:
        """The lazy result of `step`, or NotImplemented if it needs the logits' values."""
        hidden, head, dtype = self.hidden, self.head, self.dtype
        if name in _ELEMENTWISE and not kwargs and all(type(x) in (int, float) for x in operands):
            head = dataclasses.replace(head, steps=(*head.steps, step), changes_values=True)
        elif name in _CASTING and (cast := _cast(self, step)) is not None:
            if cast == dtype:
                return self
            dtype = cast
            changes = head.changes_values or dtype != torch.float32
            head = dataclasses.replace(head, steps=(*head.steps, step), changes_values=changes)
        elif name in _RESHAPING:
            if (reshaped := _reshape(self, name, step, operands)) is None:
                return NotImplemented
            hidden = reshaped
        elif name not in _COPYING:
            return NotImplemented
        if name == "detach" or not torch.is_grad_enabled():
            hidden, head = hidden.detach(), _detached(head)
        child = LazyLogits.over(hidden, head, dtype, self.family)
        child._parent = self
        child._derive = step
        self._children.append(weakref.ref(child))
        return child

    def _by_tiles(
        self, reduce: Transform, dtype: torch.dtype, device: torch.device | str, *width: int
    ) -> torch.Tensor:
        """Apply `reduce` to a tile of logits at a time. It maps [n, vocabulary] to [n, *width]."""
        hidden, head = self.hidden.detach().reshape(-1, self.hidden.shape[-1]), self.head
        result = torch.empty((len(hidden), *width), dtype=dtype, device=device)
        with torch.no_grad():
            for rows in chunked_loss.tiles(len(hidden), self.shape[-1], head.tile):
                tile = _compute(head, self.family, hidden[rows], head.weight, head.bias)
                result[rows] = reduce(tile).to(device)
        return result.view((*self.shape[:-1], *width))


def _compute(
    head: Head,
    family: Family,
    hidden: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
) -> torch.Tensor:
    """The ordinary logits. Backward passes in its own aliases of the head's weight and bias."""
    if torch_private.version(head.weight) != family.version:
        raise language.translated(OomcastError(text("guard.stale_logits")))
    with autocast(hidden.device.type, None):
        return head.finish(dataclasses.replace(head, weight=weight, bias=bias).project(hidden))


def _detached(head: Head) -> Head:
    bias = None if head.bias is None else head.bias.detach()
    return dataclasses.replace(head, weight=head.weight.detach(), bias=bias)


def _cast(logits: LazyLogits, step: Transform) -> torch.dtype | None:
    """The dtype that `step` gives, if it is a float of at most 32 bits and nothing else changes."""
    result = step(logits.hidden.detach().new_empty(0, dtype=logits.dtype))
    if not torch.is_tensor(result) or result.device != logits.device:
        return None
    return result.dtype if result.is_floating_point() and result.element_size() <= 4 else None


def _reshape(
    logits: LazyLogits, name: str, step: Transform, operands: Sequence[object]
) -> torch.Tensor | None:
    """The hidden states reshaped as `step` would the logits, if it leaves the vocabulary alone."""
    hidden = logits.hidden
    if name == "__getitem__":
        return step(hidden) if _spares_last(operands[0], hidden.dim()) else None
    outline = step(torch.empty(logits.shape, dtype=logits.dtype, device="meta"))
    if outline.shape[-1:] != logits.shape[-1:] or outline.dtype != logits.dtype:
        return None
    return hidden.reshape(*outline.shape[:-1], hidden.shape[-1])


def _spares_last(index: object, dimensions: int) -> bool:
    """Whether `tensor[index]` is sure to keep the whole of the tensor's last dimension."""
    items = index if isinstance(index, tuple) else (index,)
    if not items or isinstance(index, list) or any(isinstance(i, (list, bool)) for i in items):
        return False
    if isinstance(items[-1], slice) and items[-1] == slice(None):
        return True
    if any(item is Ellipsis for item in items[:-1]):
        return False
    masks = [i for i in items if getattr(i, "dtype", None) in (torch.bool, torch.uint8)]
    consuming = [i for i in items if i is not None and i is not Ellipsis]
    return len(consuming) + sum(mask.dim() - 1 for mask in masks) < dimensions


def _over_vocabulary(
    logits: LazyLogits, dim: int | None = None, keepdim: bool = False, **other: object
) -> bool:
    """Whether these arguments of `argmax` ask for the best token at each position."""
    return other.get("axis", dim) in (-1, logits.dim() - 1) and not keepdim and "out" not in other


def _cross_entropy(
    logits: LazyLogits, target: torch.Tensor | None = None, *positional: object, **options: Any
) -> object:
    """The chunked loss, or NotImplemented for a call of `cross_entropy` that it does not cover."""
    rare = [options.pop(name, None) for name in ("weight", "size_average", "reduce")]
    if (
        positional
        or any(value is not None for value in rare)
        or logits.dim() != 2
        or target is None
        or target.dtype != torch.long
        or target.shape != logits.shape[:1]
        or target.device != logits.device
        or options.get("reduction", "mean") not in ("mean", "sum", "none")
        or not math.prod(logits.shape)
    ):
        return NotImplemented
    logits.family.fused = True
    head = logits.head if torch.is_grad_enabled() else _detached(logits.head)
    result = chunked_loss.cross_entropy(logits.hidden, head, target, **options)
    return result if autocast_dtype(logits.device.type) else result.to(logits.dtype)


def _late_hook(
    func: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]
) -> object:
    """Register a gradient hook on logits whose loss was chunked, or refuse the chunked loss.

    A script's own hook wants the logits' gradient, which the chunked loss never makes. A wrapper
    such as FSDP hooks every output only to learn that backward has begun, and the loss tells it.
    """
    frame: FrameType | None = sys._getframe()
    while frame is not None and (
        frames.is_ours(frame.f_code.co_filename) or frames.module_of(frame) in _DISPATCHERS
    ):
        frame = frame.f_back
    if frame is None or not frames.module_of(frame).startswith(_WRAPPERS):
        raise UnsuitableError("chunked")
    with torch_private.plain_functions():
        return func(*args, **kwargs)
