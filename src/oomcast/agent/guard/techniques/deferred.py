"""Tensors that are computed only if the script uses them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from oomcast.agent.guard import torch_private

# Questions that the shell answers by itself.
_DESCRIBING = frozenset(
    {
        *("shape", "size", "dim", "ndim", "numel", "nelement", "__len__", "__hash__", "dtype"),
        *("element_size", "is_floating_point", "is_complex", "layout", "is_sparse", "is_nested"),
        *("device", "get_device", "is_cuda", "is_cpu", "is_meta", "untyped_storage", "_base"),
        *("requires_grad", "grad_fn", "is_leaf", "output_nr", "_version"),
    }
)
Compute = Callable[..., Any]


class Deferred(torch.Tensor):
    """Stands for `compute(*sources)`, with its shape, dtype and device but none of its memory.

    It has a true place in the autograd graph, so gradients are right even when it reaches C++ or
    a custom `autograd.Function` without passing through `__torch_function__`.
    """

    _compute: Compute | None
    _sources: Sequence[Any]
    _value: Any = None
    _revealed: Any = None
    _node: Any = None

    @classmethod
    def of(cls, compute: Compute, sources: Sequence[Any], shape: Sequence[int], dtype: Any) -> Any:
        """The first source gives the device."""
        blank = sources[0].new_empty((), dtype=dtype).detach().expand(shape)
        made = _Link.apply(lambda: torch_private.subclass(cls, blank), compute, *sources)
        made._compute, made._sources, made._node = compute, sources, made.grad_fn
        return made

    @property
    def made(self) -> bool:
        return self._value is not None

    @property
    def adopted(self) -> bool:
        """Whether a custom `autograd.Function` has since returned it as its own output."""
        return self.grad_fn is not self._node

    def dense(self) -> Any:
        """The ordinary tensor that this one stands for."""
        if not self.made:
            self._make()
        if not self.adopted:
            return self._value
        if self._revealed is None:
            with torch.enable_grad():
                self._revealed = _Reveal.apply(self)
        return self._revealed

    def _make(self) -> None:
        with torch.set_grad_enabled(self._node is not None):
            self._fill(self._evaluate())

    def _evaluate(self) -> Any:
        assert self._compute is not None
        return self._compute(*self._sources)

    def _fill(self, value: Any) -> None:
        self._value, self._compute, self._sources = value, None, ()

    @classmethod
    def _shortcut(cls, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The result of a call that needs no dense tensor, or NotImplemented."""
        return NotImplemented

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if name == "__get__":
            name = getattr(func.__self__, "__name__", "")
        if name in _DESCRIBING:
            with torch_private.plain_functions():
                return func(*args, **kwargs)
        if (result := cls._shortcut(name, func, args, kwargs)) is not NotImplemented:
            return result
        args, kwargs = torch_private.map_type(Deferred, Deferred.dense, (args, kwargs))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Below autograd no graph is recorded, so a value made here must not be kept.
        def value(tensor: Deferred) -> Any:
            return tensor._value if tensor.made else tensor._evaluate()

        args, kwargs = torch_private.map_type(Deferred, value, (args, kwargs or {}))
        return func(*args, **kwargs)


class _Link(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shell: Callable[[], Any], compute: Compute, *sources: Any) -> Any:
        ctx.compute, ctx.sources = compute, sources
        ctx.set_materialize_grads(False)
        return shell()

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
        wanted = ctx.needs_input_grad[2:]
        if gradient is None:
            return (None,) * (2 + len(wanted))
        sources = [
            source.detach().requires_grad_() if needed else source
            for source, needed in zip(ctx.sources, wanted, strict=True)
        ]
        with torch.enable_grad():
            value = ctx.compute(*sources)
        inputs = [source for source, needed in zip(sources, wanted, strict=True) if needed]
        found = iter(torch.autograd.grad(value, inputs, gradient, allow_unused=True))
        return None, None, *(next(found) if needed else None for needed in wanted)


class _Reveal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Deferred) -> Any:
        return tensor._value.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        return gradient
