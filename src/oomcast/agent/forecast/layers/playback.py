"""Stands in for one call of a layer, by doing what another layer's tapes say."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from oomcast.agent.forecast.layers import tapes
from oomcast.agent.forecast.layers.tapes import Backward, Forward, Layer, Result, Tape
from oomcast.agent.virtual_gpu import torch_private
from oomcast.agent.virtual_gpu.journal import Allocation
from oomcast.agent.virtual_gpu.kernels import autocast
from oomcast.agent.virtual_gpu.machine import machine
from oomcast.agent.virtual_gpu.tensor import storage_info
from oomcast.agent.virtual_gpu.tensor.storage_info import StorageInfo
from oomcast.common.allocator.blocks import Block


class PlayedCall:
    """Allocates what the layer would, and holds it for as long as autograd would.

    Its output and its gradients are ordinary fake tensors, so the layers around it run as usual.
    The tape for backward does not exist yet when forward is played. It comes from a later layer,
    whose backward pass is earlier. `kept` is as in `Backward`, from the pass that was executed.
    """

    def __init__(
        self,
        layer: Layer,
        forward: Forward,
        kept: frozenset[int],
        find_backward: Callable[[], Backward | None],
    ) -> None:
        self.is_complete = not forward.has_backward
        self._layer, self._forward, self._kept = layer, forward, kept
        self._find_backward = find_backward

    def run(self, hidden: torch.Tensor) -> object:
        with torch_private.without_function_mode():
            if self._forward.has_backward:
                output = _Node.apply(hidden, self)
            else:
                output = self.forward(hidden, [])
        extras = self._forward.extras
        return output if extras is None else (output, *[None] * extras)

    def forward(self, hidden: torch.Tensor, slots: list[StorageInfo | None]) -> torch.Tensor:
        """Return the output, and leave in `slots` the memory that is saved for backward."""
        slots += (storage_info.peek(hidden), None)
        self._play(self._forward.tape, slots)
        with torch_private.without_dispatch_mode():
            output = _tensor(self._forward.output, slots)
            for cast in self._forward.casts:
                autocast.cache(_tensor(cast, slots))
        for position, slot in enumerate(self._forward.shared):
            if position not in self._kept:
                slots[slot] = None
        return output

    def backward(
        self, gradient: torch.Tensor, slots: list[StorageInfo | None]
    ) -> torch.Tensor | None:
        """Return the input's gradient. If no tape applies, the call stays incomplete."""
        backward, given = self._find_backward(), storage_info.peek(gradient)
        condition = tapes.condition_of(self._layer, gradient)
        if not (backward and backward.condition == condition and given and slots):
            return None
        # Autograd holds this gradient until we return, and the layer would free it before that.
        if tapes.OUTPUT_GRADIENT in (backward.gradient.slot, *backward.tape.events):
            slots[tapes.OUTPUT_GRADIENT] = taken = StorageInfo(given.gpu)
            taken.take_over(given)
            del taken
        self._play(backward.tape, slots)
        with torch_private.without_dispatch_mode():
            for position, result in backward.weights:
                self._layer.trained[position].grad = _tensor(result, slots)
            passed_on = _tensor(backward.gradient, slots)
        slots.clear()
        self.is_complete = True
        return passed_on

    def _play(self, tape: Tape, slots: list[StorageInfo | None]) -> None:
        name, phase = self._layer.name, machine.journal.phase
        alive: dict[int, tuple[Allocation, Block | None]] = {}  # Most never need a `StorageInfo`.
        for event in tape.events:
            if not isinstance(event, int):
                gpu, size, stream, op, shape, dtype, site, part, formula, kind = event
                module = "" if part is None else name + part
                made = Allocation(gpu, size, stream, op, shape, dtype, site, module, phase, formula)
                made.kind = kind
                alive[len(slots)] = made, machine.allocate(made)
                slots.append(None)
            elif event in alive:
                machine.free(*alive.pop(event))
            else:
                slots[event] = None
        for slot, (made, block) in alive.items():
            slots[slot] = info = StorageInfo(made.gpu)
            info.allocation, info.block = made, block
        machine.clock.play(tape.ticks)


def _tensor(result: Result, slots: list[StorageInfo | None]) -> torch.Tensor:
    info = slots[result.slot]
    assert info is not None
    info.trust = result.trust
    return storage_info.make_fake(result.layout, info, result.fill)


class _Node(torch.autograd.Function):
    """The layer's place in autograd's graph. What it saves is freed when the graph is dropped."""

    @staticmethod
    def forward(context: Any, hidden: torch.Tensor, call: PlayedCall) -> torch.Tensor:
        context.call, context.slots = call, []
        return call.forward(hidden, context.slots)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, None]:
        with torch_private.without_function_mode():
            return context.call.backward(gradient, context.slots), None
