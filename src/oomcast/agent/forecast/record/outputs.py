"""Makes up the result of a call that is skipped, from what the same call returned before."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch

from oomcast.agent import pytree
from oomcast.agent.forecast.model.fitting import Fitter, Vector
from oomcast.agent.forecast.model.template import MIN_SAMPLES
from oomcast.agent.forecast.model.trace import AllocationTrace
from oomcast.agent.forecast.record.spans import Span
from oomcast.agent.virtual_gpu.journal import Allocation
from oomcast.agent.virtual_gpu.kernels import autocast
from oomcast.agent.virtual_gpu.tensor import storage_info
from oomcast.agent.virtual_gpu.thread_state import HOST

MAX_SAMPLES = 64


@dataclass
class _Placeholder:
    """Stands for one tensor in the outline of a result."""

    dtype: torch.dtype
    dimensions: slice  # where its sizes are, in the list of all the outputs' sizes
    gpu: int
    trust: storage_info.Trust
    requires_grad: bool
    argument: int | None  # the position of the argument that it is, if the call returned one
    key: int | None = None  # its key among the allocations that outlive the span


class OutputStubs:
    """Learns what one call returns, so that it can be skipped and the job still gets a result.

    It keeps the last result's containers with a placeholder for each tensor, and fits the tensors'
    sizes as functions of the arguments' sizes.
    """

    def __init__(self) -> None:
        self._outline: object = None
        # The number of dimensions of each argument, and where each output's sizes are.
        self._form: tuple[list[int], list[slice]] = ([], [])
        self._samples: dict[Vector, Vector] = {}
        self._fitter: Fitter | None = None

    def add_sample(self, arguments: list[torch.Tensor], result: object, span: Span) -> None:
        """Learn from a call that was executed in this span. `arguments` are its tensors."""
        dimensions: list[int] = []
        placeholders: list[tuple[_Placeholder, Allocation | None]] = []
        try:
            outline = pytree.map_tensors(
                result, lambda t: _placeholder(t, arguments, dimensions, placeholders), strict=True
            )
        except pytree.OpaqueError:
            self._samples.clear()
            return
        form = (
            [len(a.shape) for a in arguments],
            [placeholder.dimensions for placeholder, _ in placeholders],
        )
        if form != self._form:
            self._samples.clear()
        self._outline, self._form = outline, form
        if len(self._samples) < MAX_SAMPLES:
            self._samples[_dimensions(arguments)], self._fitter = tuple(dimensions), None

        def note_keys(trace: AllocationTrace) -> None:
            keys = {trace.allocations[slot]: key for slot, key in trace.survivors}
            for placeholder, allocation in placeholders:
                placeholder.key = keys.pop(allocation, None) if allocation else None

        span.on_recorded.append(note_keys)

    def make_stub(self, arguments: list[torch.Tensor]) -> Callable[[Span], object] | None:
        """A function that makes the result for these arguments, or None if its shapes are not
        known.
        """
        dimensions = self._predict(arguments)
        if dimensions is None:
            return None
        return lambda span: pytree.map_tensors(
            self._outline,
            lambda placeholder: _fill(placeholder, arguments, dimensions, span),
            _Placeholder,
        )

    def _predict(self, arguments: list[torch.Tensor]) -> Vector | None:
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


class CastStubs:
    """Stands in for the casts of weights that one call leaves in autocast's cache.

    They are freed after the call, where its autocast block ends. A skipped call must leave
    something to be freed there, or the replay would keep the casts that its template made.
    """

    def __init__(self) -> None:
        self._survivors: list[tuple[int, int]] = []  # the GPU and the key of each

    def add_sample(self, span: Span) -> None:
        infos = map(storage_info.info_of, autocast.cached_casts())
        casts = {info.allocation for info in infos if info}

        def note_keys(trace: AllocationTrace) -> None:
            made = [(trace.allocations[slot], key) for slot, key in trace.survivors]
            self._survivors = [(each.gpu, key) for each, key in made if each in casts]

        span.on_recorded.append(note_keys)

    def leave(self, span: Span) -> None:
        for gpu, key in self._survivors:
            tensor = storage_info.make(storage_info.Layout.dense([1], torch.uint8), gpu, "stub")
            autocast.cache(tensor)
            if (info := storage_info.info_of(tensor)) and info.allocation:
                span.adopted[info.allocation] = key


def _dimensions(tensors: list[torch.Tensor]) -> Vector:
    return tuple(size for tensor in tensors for size in tensor.shape)


def _placeholder(
    tensor: torch.Tensor,
    arguments: list[torch.Tensor],
    dimensions: list[int],
    placeholders: list[tuple[_Placeholder, Allocation | None]],
) -> _Placeholder:
    if type(tensor) is not torch.Tensor:
        raise pytree.OpaqueError(type(tensor).__name__)
    info, start = storage_info.info_of(tensor), len(dimensions)
    same = (
        i
        for i, a in enumerate(arguments)
        if storage_info.info_of(a) is info and a.shape == tensor.shape
    )
    dimensions += tensor.shape
    placeholder = _Placeholder(
        tensor.dtype,
        slice(start, len(dimensions)),
        info.gpu if info else HOST,
        max(info.trust, storage_info.ASSUMED) if info else storage_info.ASSUMED,
        tensor.requires_grad,
        next(same, None) if info else None,
    )
    placeholders.append((placeholder, info.allocation if info else None))
    return placeholder


def _fill(
    placeholder: _Placeholder, arguments: list[torch.Tensor], dimensions: Vector, span: Span
) -> torch.Tensor:
    """Make the fake tensor that a placeholder stands for."""
    if placeholder.argument is not None:
        return arguments[placeholder.argument]
    layout = storage_info.Layout.dense(dimensions[placeholder.dimensions], placeholder.dtype)
    tensor = storage_info.make(layout, placeholder.gpu, "stub")
    if info := storage_info.info_of(tensor):
        info.trust = placeholder.trust
        if info.allocation and placeholder.key is not None:
            span.adopted[info.allocation] = placeholder.key
    if placeholder.requires_grad:
        tensor = _Derived.apply(_ROOT, [tensor])
    return tensor


class _Derived(torch.autograd.Function):
    """Gives a tensor a `grad_fn`, since a leaf that needs a gradient cannot be changed in place."""

    @staticmethod
    def forward(context: object, root: torch.Tensor, holder: list[torch.Tensor]) -> torch.Tensor:
        return holder.pop()

    @staticmethod
    def backward(context: object, gradient: torch.Tensor) -> tuple[None, None]:
        return None, None


_ROOT = torch.zeros((), device="cpu", requires_grad=True)
