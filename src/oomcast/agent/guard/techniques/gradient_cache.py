"""Gradient caching (Gao et al. 2021, arXiv:2101.06983), for a loss that couples its rows.

The model runs in parts without a graph, and the loss sees the whole batch's outputs once. Then each
part runs again, with the same random state, and takes its rows of those outputs' gradients.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from oomcast.agent.guard import nested
from oomcast.agent.guard.splitting import comparison
from oomcast.agent.guard.splitting.rows import BatchRows
from oomcast.agent.guard.state import (
    RandomState,
    UnsuitableError,
    autocast,
    autocast_dtype,
    no_graph,
    setting,
    without_noise,
)
from oomcast.agent.guard.techniques.deferred import Deferred

Divide = Callable[[BatchRows], list[list[int]]]
Monitor = Callable[[BatchRows, list[int]], contextlib.AbstractContextManager[Any]]


class GradientCache:
    def __init__(self, model: Any, config: Any, devices: list[int], vouched: bool) -> None:
        """`vouched`: the model is known to treat each row by itself."""
        self._model, self._config, self._devices = model, config, devices
        self._vouched = vouched
        self._calls: list[_Call] = []
        self._used: set[int] = set()  # the outputs that this job's loss reads

    @contextlib.contextmanager
    def intercepting(self, divide: Divide) -> Iterator[None]:
        forward = self._model.forward

        def in_parts(*args: Any, **kwargs: Any) -> Any:
            rows = BatchRows((args, kwargs), self._config)
            if not torch.is_grad_enabled():
                return forward(*args, **kwargs)
            if not rows.separable or any(t.requires_grad for t in nested.tensors(rows.batch)):
                raise UnsuitableError("cached")
            if not self._vouched and rows.count > 1:
                self._check_independence(forward, rows)
            self._calls.append(_Call(forward, rows, divide(rows), self._devices, self._used))
            return self._calls[-1].outputs()

        try:
            with setting(self._model, "forward", in_parts):
                yield
        finally:
            self._calls.clear()

    def _check_independence(self, forward: Any, rows: BatchRows) -> None:
        """The first row's outputs must be the same alone as beside the second."""
        state, results = RandomState(self._devices), []
        with no_graph(), without_noise(self._model), comparison.ToleranceMode() as tolerance:
            for args, kwargs in (rows.take([0]), rows.take([0, 1])):
                results.append(nested.tensors(forward(*args, **kwargs)))
        state.restore()
        for alone, together in zip(*results, strict=True):
            if not alone.dim() or together.shape != (2 * len(alone), *alone.shape[1:]):
                continue  # it cannot be joined either, which shows if the loss reads it
            difference = (together[: len(alone)].float() - alone.float()).norm()
            if not difference <= tolerance.tolerance * alone.float().norm():
                raise UnsuitableError("cached")
        self._vouched = True

    def replay(self, watch: Monitor) -> None:
        """After the loss's backward pass."""
        if not self._calls:  # the script calls the model's insides
            raise UnsuitableError("cached")
        after = RandomState(self._devices)
        while self._calls:
            self._calls.pop().replay(watch)
        after.restore()


class _Call:
    def __init__(
        self,
        forward: Any,
        rows: BatchRows,
        parts: list[list[int]],
        devices: list[int],
        used: set[int],
    ) -> None:
        self._forward, self._rows, self._parts = forward, rows, parts
        self._devices, self._used = devices, used
        self._device = nested.tensors(rows.batch)[0].device
        self._dtype = autocast_dtype(self._device.type)
        self._states: list[RandomState] = []
        self._values: dict[int, Any] = {}
        self._gradients: dict[int, Any] = {}

    def _run(self, part: list[int]) -> tuple[Any, list[Any]]:
        args, kwargs = self._rows.take(part)
        with autocast(self._device.type, self._dtype):
            outputs = self._forward(*args, **kwargs)
        return outputs, [value for _, value in nested.leaves(outputs)]

    def outputs(self) -> Any:
        """What the model would have returned. A tensor in it is gathered when it is first read."""
        pieces: dict[int, list[Any]] = {index: [] for index in self._used}
        result = None
        for part in self._parts:
            self._states.append(RandomState(self._devices))
            with no_graph():
                outputs, values = self._run(part)
                for index in pieces.keys() & range(len(values)):
                    pieces[index].append(self._piece(values[index], part))
            if result is None:
                stand_ins = [self._stand_in(i, value, part) for i, value in enumerate(values)]
                result = nested.rebuild(outputs, stand_ins)
            del outputs, values
        self._values = {index: self._join(found) for index, found in pieces.items() if found}
        torch.clear_autocast_cache()  # weights cast without a graph must not be reused with one
        return result

    def _stand_in(self, index: int, value: Any, part: list[int]) -> Any:
        if not torch.is_tensor(value):
            return value if value is None or isinstance(value, (int, float, str)) else _Unusable()
        shape = (
            (len(value) // len(part) * self._rows.count, *value.shape[1:]) if value.dim() else ()
        )
        anchor = torch.zeros((), device=value.device, requires_grad=value.is_floating_point())
        gather = functools.partial(_Gather.apply, self, index)
        return Deferred.of(gather, (anchor,), shape, value.dtype)

    @staticmethod
    def _piece(value: Any, part: list[int]) -> Any:
        if not torch.is_tensor(value) or not value.dim() or len(value) % len(part):
            raise UnsuitableError("cached")  # such as a loss that the model made of its rows
        return value.dense() if isinstance(value, Deferred) else value

    def _join(self, pieces: list[Any]) -> Any:
        if (
            len({(len(p) // len(r), p.shape[1:]) for p, r in zip(pieces, self._parts, strict=True)})
            > 1
        ):
            raise UnsuitableError("cached")
        return torch.cat(pieces)

    def value(self, index: int) -> Any:
        if index not in self._values:
            now, pieces = RandomState(self._devices), []
            for part, state in zip(self._parts, self._states, strict=True):
                state.restore()
                with no_graph():
                    pieces.append(self._piece(self._run(part)[1][index], part))
            now.restore()
            torch.clear_autocast_cache()
            self._values[index] = self._join(pieces)
            self._used.add(index)
        return self._values.pop(index)

    def collect(self, index: int, gradient: Any) -> None:
        earlier = self._gradients.get(index)
        self._gradients[index] = gradient if earlier is None else earlier + gradient

    def replay(self, watch: Monitor) -> None:
        self._values.clear()
        for part, state in zip(self._parts, self._states, strict=True):
            if self._gradients:
                state.restore()
                with watch(self._rows, part), torch.enable_grad():
                    self._backward(part)
        self._gradients.clear()

    def _backward(self, part: list[int]) -> None:
        values = self._run(part)[1]
        outputs, gradients = [], []
        for index, gradient in self._gradients.items():
            if (value := self._piece(values[index], part)).requires_grad:
                each = len(gradient) // self._rows.count
                outputs.append(value)
                gradients.append(gradient[part[0] * each : (part[-1] + 1) * each])
        del values
        torch.autograd.backward(outputs, gradients)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, index: int, anchor: Any) -> Any:
        ctx.call, ctx.index = call, index
        return call.value(index)

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[None, None, None]:
        ctx.call.collect(ctx.index, gradient)
        return None, None, None


class _Unusable:
    """Stands for an output that cannot be joined, such as a key-value cache."""

    def __getattr__(self, name: str) -> Any:
        if name == "dtype" or name.startswith("_"):  # asked of every output by wrappers
            raise AttributeError(name)
        raise UnsuitableError("cached")
