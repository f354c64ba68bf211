"""What a call returned, well enough to return the like without making the call."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from oomcast.agent import pytree
from oomcast.agent.forecast.model.fitting import Fitter, Vector
from oomcast.agent.forecast.model.template import MIN_SAMPLES
from oomcast.agent.forecast.model.trace import AllocationTrace
from oomcast.agent.forecast.record.spans import Span
from oomcast.agent.virtual_gpu.tensor import storage_info
from oomcast.agent.virtual_gpu.thread_state import HOST

MAX_SAMPLES = 64


@dataclass
class _Blank:
    """Where a tensor was."""

    dtype: Any
    dimensions: slice  # into those of all the outputs
    gpu: int
    trust: storage_info.Trust
    requires_grad: bool
    argument: int | None  # it is this argument, handed back
    key: int | None = None  # as a survivor of its span


class OutputStubs:
    def __init__(self) -> None:
        self._outline: Any = None
        self._form: Any = None
        self._samples: dict[Vector, Vector] = {}
        self._fitter: Fitter | None = None

    def add_sample(self, arguments: list[Any], result: Any, span: Span) -> None:
        dimensions: list[int] = []
        blanks: list[tuple[_Blank, Any]] = []
        try:
            outline = pytree.map_tensors(
                result, lambda t: _blank(t, arguments, dimensions, blanks), strict=True
            )
        except pytree.OpaqueError:
            self._samples.clear()
            return
        form = ([len(a.shape) for a in arguments], [blank.dimensions for blank, _ in blanks])
        if form != self._form:
            self._samples.clear()
        self._outline, self._form = outline, form
        if len(self._samples) < MAX_SAMPLES:
            self._samples[_dimensions(arguments)], self._fitter = tuple(dimensions), None

        def note_keys(trace: AllocationTrace) -> None:
            keys = {trace.allocations[slot]: key for slot, key in trace.survivors}
            for blank, allocation in blanks:
                blank.key = keys.pop(allocation, None)

        span.on_recorded.append(note_keys)

    def make_stub(self, arguments: list[Any]) -> Callable[[Span], Any] | None:
        """None unless the shapes that these arguments would give are known."""
        dimensions = self._predict(arguments)
        if dimensions is None:
            return None
        return lambda span: pytree.map_tensors(
            self._outline, lambda blank: _fill(blank, arguments, dimensions, span), _Blank
        )

    def _predict(self, arguments: list[Any]) -> Vector | None:
        if not self._samples or [len(a.shape) for a in arguments] != self._form[0]:
            return None
        values, results = _dimensions(arguments), self._samples.values()
        if values in self._samples or not any(results):
            return self._samples.get(values, ())
        self._fitter = fitter = self._fitter or Fitter(list(self._samples))
        if len(self._samples) < MIN_SAMPLES or not fitter.spans(values):
            return None
        fits = [fitter.fit(column) for column in zip(*results, strict=True)]
        return tuple(fit.at((*values, 1)) for fit in fits if fit) if all(fits) else None


def _dimensions(tensors: list[Any]) -> Vector:
    return tuple(size for tensor in tensors for size in tensor.shape)


def _blank(
    tensor: Any, arguments: list[Any], dimensions: list[int], blanks: list[tuple[_Blank, Any]]
) -> _Blank:
    if type(tensor) is not torch.Tensor:
        raise pytree.OpaqueError(type(tensor).__name__)
    info, start = storage_info.info_of(tensor), len(dimensions)
    same = (
        i
        for i, a in enumerate(arguments)
        if storage_info.info_of(a) is info and a.shape == tensor.shape
    )
    dimensions += tensor.shape
    blank = _Blank(
        tensor.dtype,
        slice(start, len(dimensions)),
        info.gpu if info else HOST,
        max(info.trust, storage_info.ASSUMED) if info else storage_info.ASSUMED,
        tensor.requires_grad,
        next(same, None) if info else None,
    )
    blanks.append((blank, info.allocation if info else None))
    return blank


def _fill(blank: _Blank, arguments: list[Any], dimensions: Vector, span: Span) -> Any:
    if blank.argument is not None:
        return arguments[blank.argument]
    layout = storage_info.Layout.dense(dimensions[blank.dimensions], blank.dtype)
    tensor = storage_info.make(layout, blank.gpu, "imitation")
    if info := storage_info.info_of(tensor):
        info.trust = blank.trust
        if info.allocation and blank.key is not None:
            span.adopted[info.allocation] = blank.key
    return _Derived.apply(_ROOT, [tensor]) if blank.requires_grad else tensor


class _Derived(torch.autograd.Function):
    """Gives a tensor a history, since a leaf that needs a gradient cannot be changed in place."""

    @staticmethod
    def forward(context: Any, root: Any, holder: list[Any]) -> Any:
        return holder.pop()

    @staticmethod
    def backward(context: Any, gradient: Any) -> tuple[None, None]:
        return None, None


_ROOT = torch.zeros((), device="cpu", requires_grad=True)
