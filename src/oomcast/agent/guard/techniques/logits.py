"""Logits that stay unmade through the usual road to a cross-entropy, which is then chunked."""

from __future__ import annotations

import dataclasses
import functools
import math
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from oomcast.agent import language
from oomcast.agent.guard import torch_private
from oomcast.agent.guard.state import UnsuitableError, autocast, autocast_dtype
from oomcast.agent.guard.techniques import chunked_loss
from oomcast.agent.guard.techniques.chunked_loss import Head
from oomcast.agent.guard.techniques.deferred import Deferred
from oomcast.common.errors import OomcastError
from oomcast.common.messages.text import text

_ELEMENTWISE = frozenset(
    {"mul", "__mul__", "__rmul__", "div", "true_divide", "__truediv__", "__div__", "tanh"}
)
_COPYING = frozenset({"contiguous", "clone", "detach"})
_CASTING = frozenset({"float", "to", "type"})
_RESHAPING = frozenset({"view", "reshape", "flatten", "__getitem__"})
_WRAPPERS = ("torch.", "deepspeed.", "oomcast.agent.virtual_gpu.")


@dataclasses.dataclass
class Family:
    """What the logits of one call of the output layer share."""

    version: int  # of the weight
    fused: bool = False  # a loss has gone round them
    made: bool = False


class LazyLogits(Deferred):
    """`head` applied to `hidden`. Those derived from each other are made together, so that views
    and changes in place behave as they do on ordinary tensors."""

    hidden: Any
    head: Head
    family: Family
    _parent: LazyLogits | None = None
    _derive: Callable[[Any], Any]
    _children: list[weakref.ref[LazyLogits]]

    @classmethod
    def over(cls, hidden: Any, head: Head, dtype: Any, family: Family | None = None) -> Any:
        family = family or Family(torch_private.version(head.weight))
        compute = functools.partial(_compute, head, family)
        shape = (*hidden.shape[:-1], len(head.weight))
        made = cls.of(compute, (hidden, head.weight, head.bias), shape, dtype)
        made.hidden, made.head, made.family, made._children = hidden, head, family, []
        return made

    def _make(self) -> None:
        if self._parent is None:
            super()._make()
        else:
            self._parent._make()

    def _fill(self, value: Any) -> None:
        super()._fill(value)
        self.family.made = True
        self._parent = self.hidden = None
        for child in [ref() for ref in self._children]:
            if child is not None and not child.made:
                with torch.set_grad_enabled(child._node is not None):
                    child._fill(child._derive(value))

    def _unmade(self) -> LazyLogits | None:
        """These logits as a recipe, unless they can no longer be treated as one."""
        return None if self.made or self.adopted else self

    @classmethod
    def _shortcut(cls, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        first = args[0] if args else None
        if not isinstance(first, LazyLogits) or (logits := first._unmade()) is None:
            return NotImplemented
        if func is functional.cross_entropy:
            return _cross_entropy(logits, *args[1:], **kwargs)
        if name in ("register_hook", "retain_grad") and logits.family.fused:
            return _late_hook(func, args, kwargs)
        if name == "argmax" and _over_vocabulary(logits, *args[1:], **kwargs):
            return logits._by_tiles(lambda tile: tile.argmax(-1), torch.long, logits.device)
        if name == "cpu" and not logits.requires_grad:
            return logits._by_tiles(lambda tile: tile, logits.dtype, "cpu", logits.shape[-1])
        rest = args[1:]  # the step must not keep these logits alive
        return logits._follow(name, lambda tensor: func(tensor, *rest, **kwargs), args, kwargs)

    def _follow(self, name: str, step: Callable[[Any], Any], args: Any, kwargs: Any) -> Any:
        hidden, head, dtype = self.hidden, self.head, self.dtype
        if name in _ELEMENTWISE and not kwargs and all(type(a) in (int, float) for a in args[1:]):
            head = dataclasses.replace(head, steps=(*head.steps, step), curved=True)
        elif name in _CASTING and (dtype := _cast(self, step)) is not None:
            if dtype == self.dtype:
                return self
            curved = head.curved or dtype != torch.float32
            head = dataclasses.replace(head, steps=(*head.steps, step), curved=curved)
        elif name in _RESHAPING:
            if (hidden := _reshape(self, name, step, args)) is None:
                return NotImplemented
        elif name not in _COPYING:
            return NotImplemented
        if name == "detach" or not torch.is_grad_enabled():
            hidden, head = hidden.detach(), _detached(head)
        child = LazyLogits.over(hidden, head, dtype, self.family)
        child._parent, child._derive = self, step
        self._children.append(weakref.ref(child))
        return child

    def _by_tiles(self, reduce: Callable[[Any], Any], dtype: Any, device: Any, *width: int) -> Any:
        hidden, head = self.hidden.detach().reshape(-1, self.hidden.shape[-1]), self.head
        result = torch.empty((len(hidden), *width), dtype=dtype, device=device)
        with torch.no_grad():
            for rows in chunked_loss.tiles(len(hidden), self.shape[-1], head.tile):
                tile = _compute(head, self.family, hidden[rows], head.weight, head.bias)
                result[rows] = reduce(tile).to(device)
        return result.view((*self.shape[:-1], *width))


def _compute(head: Head, family: Family, hidden: Any, weight: Any, bias: Any) -> Any:
    if torch_private.version(head.weight) != family.version:
        raise language.translated(OomcastError(text("guard.stale_logits")))
    with autocast(hidden.device.type, None):
        return head.finish(dataclasses.replace(head, weight=weight, bias=bias).project(hidden))


def _detached(head: Head) -> Head:
    bias = None if head.bias is None else head.bias.detach()
    return dataclasses.replace(head, weight=head.weight.detach(), bias=bias)


def _cast(logits: LazyLogits, step: Callable[[Any], Any]) -> Any:
    """The dtype that `step` gives, if it changes nothing else."""
    result = step(logits.hidden.detach().new_empty(0, dtype=logits.dtype))
    if not torch.is_tensor(result) or result.device != logits.device:
        return None
    return result.dtype if result.is_floating_point() and result.element_size() <= 4 else None


def _reshape(logits: LazyLogits, name: str, step: Callable[[Any], Any], args: Any) -> Any:
    """`step` applied to the hidden states instead, if it leaves the vocabulary alone."""
    hidden = logits.hidden
    if name == "__getitem__":
        return step(hidden) if _spares_last(args[1], hidden.dim()) else None
    outline = step(torch.empty(logits.shape, dtype=logits.dtype, device="meta"))
    if outline.shape[-1:] != logits.shape[-1:] or outline.dtype != logits.dtype:
        return None
    return hidden.reshape(*outline.shape[:-1], hidden.shape[-1])


def _spares_last(index: Any, dimensions: int) -> bool:
    items = index if isinstance(index, tuple) else (index,)
    if not items or isinstance(index, list) or any(isinstance(i, (list, bool)) for i in items):
        return False
    if isinstance(items[-1], slice) and items[-1] == slice(None):
        return True
    if any(item is Ellipsis for item in items[:-1]):
        return False
    masks = [i for i in items if getattr(i, "dtype", None) in (torch.bool, torch.uint8)]
    plain = [i for i in items if i is not None and i is not Ellipsis]
    return len(plain) + sum(mask.dim() - 1 for mask in masks) < dimensions


def _over_vocabulary(logits: Any, dim: Any = None, keepdim: bool = False, **other: Any) -> bool:
    return other.get("axis", dim) in (-1, logits.dim() - 1) and not keepdim and "out" not in other


def _cross_entropy(logits: LazyLogits, target: Any = None, *positional: Any, **options: Any) -> Any:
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


def _late_hook(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Wrappers hook every output to learn that backward has begun, and the loss tells them so.
    A script's own hook wants the logits' gradient, which the chunked loss never makes."""
    frame: Any = sys._getframe()
    while frame.f_globals["__name__"].startswith(("oomcast.", "torch._tensor", "torch.overrides")):
        frame = frame.f_back
    if not frame.f_globals["__name__"].startswith(_WRAPPERS):
        raise UnsuitableError("chunked")
    with torch_private.plain_functions():
        return func(*args, **kwargs)
