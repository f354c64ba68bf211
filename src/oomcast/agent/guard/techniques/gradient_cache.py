"""Gradient caching (Gao et al. 2021, arXiv:2101.06983), for a loss that couples its rows.

The model runs in parts without a graph, and the loss sees the whole batch's outputs once. Then each
part runs again, with the same random state, and takes its rows of those outputs' gradients.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn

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
    without_noise,
)
from oomcast.agent.guard.techniques.deferred import Deferred
from oomcast.agent.patching import setting

if TYPE_CHECKING:
    from transformers import PretrainedConfig

# Divides the arguments of one call of the model into parts, each a list of consecutive rows.
Divide = Callable[[BatchRows], list[list[int]]]
# Measures the memory of one part's forward and backward pass.
Measure = Callable[[BatchRows, list[int]], contextlib.AbstractContextManager[None]]


class GradientCache:
    """Runs a model in parts while the loss sees the whole batch.

    Run the job's forward and backward pass under `intercepting`, and then call `replay`. Unless
    `independent` says that the model treats each row by itself, the first call checks that.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        config: PretrainedConfig | None,
        devices: list[int],
        independent: bool,
    ) -> None:
        self._model = model
        self._config = config
        self._devices = devices
        self._independent = independent
        self._calls: list[_Call] = []
        self._used: set[int] = set()  # the indices of the outputs that the job's loss reads

    @contextlib.contextmanager
    def intercepting(self, divide: Divide) -> Iterator[None]:
        """Make each call of the model run in parts, and return outputs that collect gradients."""
        forward = self._model.forward

        def in_parts(*args: object, **kwargs: object) -> object:
            rows = BatchRows((args, kwargs), self._config)
            if not torch.is_grad_enabled():
                return forward(*args, **kwargs)
            if not rows.separable or any(t.requires_grad for t in nested.tensors(rows.batch)):
                raise UnsuitableError("cached")
            if not self._independent and rows.count > 1:
                self._check_independence(forward, rows)
            self._calls.append(_Call(forward, rows, divide(rows), self._devices, self._used))
            return self._calls[-1].outputs()

        try:
            with setting(self._model, "forward", in_parts):
                yield
        finally:
            self._calls.clear()

    def _check_independence(self, forward: Callable[..., object], rows: BatchRows) -> None:
        """Refuse a model whose outputs for the first row change when the second is beside it."""
        state = RandomState(self._devices)
        results = []
        with no_graph(), without_noise(self._model), comparison.ToleranceMode() as precision:
            for args, kwargs in (rows.take([0]), rows.take([0, 1])):
                results.append(nested.tensors(forward(*args, **kwargs)))
        state.restore()
        for alone, together in zip(*results, strict=True):
            if not alone.dim() or together.shape != (2 * len(alone), *alone.shape[1:]):
                continue  # It cannot be joined either, which shows if the loss reads it.
            difference = (together[: len(alone)].float() - alone.float()).norm()
            if not difference <= precision.tolerance * alone.float().norm():
                raise UnsuitableError("cached")
        self._independent = True

    def replay(self, measure: Measure) -> None:
        """After the loss's backward pass, run each part again to get the weights' gradients."""
        if not self._calls:  # The script calls the model's submodules, and never the model.
            raise UnsuitableError("cached")
        after = RandomState(self._devices)
        while self._calls:
            self._calls.pop().replay(measure)
        after.restore()


class _Call:
    """One call of the model. Its outputs are known by their index in `nested.leaves`."""

    def __init__(
        self,
        forward: Callable[..., object],
        rows: BatchRows,
        parts: list[list[int]],
        devices: list[int],
        used: set[int],
    ) -> None:
        self._forward = forward
        self._rows = rows
        self._parts = parts
        self._devices = devices
        self._used = used
        self._device = nested.tensors(rows.batch)[0].device
        self._dtype = autocast_dtype(self._device.type)
        self._states: list[RandomState] = []  # before each part
        self._values: dict[int, torch.Tensor] = {}
        self._gradients: dict[int, torch.Tensor] = {}

    def _run(self, part: list[int]) -> tuple[object, list[object]]:
        """The model's outputs for one part, both as it returned them and as a flat list."""
        args, kwargs = self._rows.take(part)
        with autocast(self._device.type, self._dtype):
            outputs = self._forward(*args, **kwargs)
        return outputs, [value for _, value in nested.leaves(outputs)]

    def outputs(self) -> object:
        """What the model would have returned for the whole batch, with deferred tensors in it.

        The outputs that the loss has read before are gathered now. Any other costs one more pass
        when it is first read.
        """
        pieces: dict[int, list[torch.Tensor]] = {index: [] for index in self._used}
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
        torch.clear_autocast_cache()  # Weights cast without a graph must not be reused with one.
        return result

    def _stand_in(self, index: int, value: object, part: list[int]) -> object:
        """What takes the place of one output for the whole batch, given its value for a part."""
        if not torch.is_tensor(value):
            return value if value is None or isinstance(value, (int, float, str)) else _Unusable()
        shape = (
            (len(value) // len(part) * self._rows.count, *value.shape[1:]) if value.dim() else ()
        )
        anchor = torch.zeros((), device=value.device, requires_grad=value.is_floating_point())
        gather = functools.partial(_Gather.apply, self, index)
        return Deferred.of(gather, (anchor,), shape, value.dtype)

    @staticmethod
    def _piece(value: object, part: list[int]) -> torch.Tensor:
        """One part's output, which must have the same number of entries for each of its rows."""
        if not torch.is_tensor(value) or not value.dim() or len(value) % len(part):
            raise UnsuitableError("cached")  # such as a loss that the model made of its rows
        return value.dense() if isinstance(value, Deferred) else value

    def _join(self, pieces: list[torch.Tensor]) -> torch.Tensor:
        row_shapes = {
            (len(piece) // len(part), piece.shape[1:])
            for piece, part in zip(pieces, self._parts, strict=True)
        }
        if len(row_shapes) > 1:
            raise UnsuitableError("cached")
        return torch.cat(pieces)

    def value(self, index: int) -> torch.Tensor:
        """Hand over one output for the whole batch, running the parts again if it is new."""
        if index not in self._values:
            now = RandomState(self._devices)
            pieces = []
            for part, state in zip(self._parts, self._states, strict=True):
                state.restore()
                with no_graph():
                    pieces.append(self._piece(self._run(part)[1][index], part))
            now.restore()
            torch.clear_autocast_cache()
            self._values[index] = self._join(pieces)
            self._used.add(index)
        return self._values.pop(index)

    def collect(self, index: int, gradient: torch.Tensor) -> None:
        """Keep the loss's gradient for one output until `replay`."""
        earlier = self._gradients.get(index)
        self._gradients[index] = gradient if earlier is None else earlier + gradient

    def replay(self, measure: Measure) -> None:
        self._values.clear()
        for part, state in zip(self._parts, self._states, strict=True):
            if self._gradients:
                state.restore()
                with measure(self._rows, part), torch.enable_grad():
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
    """Gives the loss one output of a call, and caches its gradient. `anchor` puts it in a graph."""

    @staticmethod
    def forward(ctx: Any, call: _Call, index: int, anchor: torch.Tensor) -> torch.Tensor:
        ctx.call = call
        ctx.index = index
        return call.value(index)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[None, None, None]:
        ctx.call.collect(ctx.index, gradient)
        return None, None, None


class _Unusable:
    """Stands for an output that cannot be joined, such as a key-value cache."""

    def __getattr__(self, name: str) -> NoReturn:
        if name == "dtype" or name.startswith("_"):  # Wrappers ask these of every output.
            raise AttributeError(name)
        raise UnsuitableError("cached")
