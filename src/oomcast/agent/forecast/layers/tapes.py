"""Records what one call of a layer does, in a form that is equal for layers that do the same."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import torch

from oomcast.agent import frames
from oomcast.agent.forecast.layers.likeness import NotComparable
from oomcast.agent.virtual_gpu import torch_private
from oomcast.agent.virtual_gpu.journal import ALLOCATE, FREE, Allocation, Formula, Site
from oomcast.agent.virtual_gpu.kernels import autocast
from oomcast.agent.virtual_gpu.machine import machine
from oomcast.agent.virtual_gpu.tensor import storage_info
from oomcast.agent.virtual_gpu.tensor.storage_info import Layout, StorageInfo, Trust
from oomcast.agent.virtual_gpu.thread_state import tls
from oomcast.agent.virtual_gpu.timing.clock import Tick
from oomcast.common.terms import Kind

# A tape names each allocation by a slot. The layer's own follow these two, in their order.
INPUT, OUTPUT_GRADIENT = 0, 1


class Request(NamedTuple):
    """An `Allocation`, without what tells one layer's from another's."""

    gpu: int
    size: int
    stream: int
    op: str
    shape: tuple[int, ...]
    dtype: str
    site: Site | None
    module: str | None  # what follows the layer's name, or None if no module is to blame
    formula: Formula | None
    kind: Kind | None


class Result(NamedTuple):
    """A tensor that a layer leaves behind."""

    slot: int
    layout: Layout
    trust: Trust
    fill: float


class Tape(NamedTuple):
    """What a layer asks of the allocator and of the clock, in one direction."""

    events: list[Request | int]  # An integer frees that slot.
    ticks: list[Tick]


class Forward(NamedTuple):
    """A layer's forward pass, with what it leaves to its caller."""

    tape: Tape
    output: Result
    extras: int | None  # It returned a tuple with so many `None`s after its output, or no tuple.
    casts: list[Result]  # of weights, which it left in autocast's cache
    has_backward: bool

    @property
    def shared(self) -> list[int]:
        """The slots that others hold too. The layer may or may not keep them for backward."""
        return [INPUT, self.output.slot, *(cast.slot for cast in self.casts)]


class Backward(NamedTuple):
    """A layer's backward pass, with the gradients that it leaves."""

    tape: Tape
    condition: Hashable  # see `condition_of`
    gradient: Result  # of the input
    weights: list[tuple[int, Result]]  # each new gradient, with the position of its weight
    kept: frozenset[int]  # the positions in `Forward.shared` of those that it frees


class Layer(NamedTuple):
    """One layer, as a call finds it."""

    position: int  # in its list
    name: str
    trained: list[torch.Tensor]  # its weights that need gradients


def condition_of(layer: Layer, gradient: torch.Tensor) -> Hashable:
    """What a backward pass depends on besides its forward pass. The function mode must be off."""
    has_gradient = tuple([weight.grad is not None for weight in layer.trained])
    return gradient.shape, gradient.stride(), gradient.dtype, has_gradient


class WatchedCall:
    """Follows one call of a layer, and later its part of the backward pass.

    It holds no tensor, so it changes nothing. A tape is made only if it is the whole story: by the
    end of its backward pass, the layer must have left nothing but gradients.
    """

    def __init__(self, layer: Layer, arguments: Hashable) -> None:
        self.layer, self.arguments = layer, arguments
        self.forward: Forward | None = None
        self.backward: Backward | None = None
        self.obstacle = ""  # why it has no tape
        self.frees_others = False  # It also freed something that its tapes leave out.
        self._recomputes = tls.backward
        self._slots: dict[Allocation | None, int] = {}  # of what is alive
        self._count = OUTPUT_GRADIENT + 1  # of slots
        self._shared: list[weakref.ref[StorageInfo]] = []
        self._began = (0, 0)  # in the journal and in the clock's log
        self._condition: Hashable = None
        self._old_gradients: list[bool] = []

    @property
    def is_complete(self) -> bool:
        return self.forward is not None and self.forward.has_backward == bool(self.backward)

    def run(self, call: Callable[[], object], hidden: torch.Tensor) -> object:
        casts, values = autocast.count_casts(), machine.journal.shapes_from_values
        self._begin()
        result = call()
        with torch_private.without_function_mode():
            try:
                if machine.journal.shapes_from_values != values:
                    raise NotComparable("its shapes depend on values")
                self._end_forward(hidden, result, autocast.cached_casts(casts))
            except NotComparable as error:
                self.obstacle = str(error)
        return result

    def _begin(self) -> None:
        self._began = len(machine.journal.events), len(machine.clock.log or ())

    def _end_forward(self, hidden: torch.Tensor, result: object, casts: list[torch.Tensor]) -> None:
        output, extras = (result[0], len(result) - 1) if type(result) is tuple else (result, None)
        if type(result) is tuple and any(extra is not None for extra in result[1:]):
            raise NotComparable("it returns more than its hidden states")
        if type(output) is not torch.Tensor:
            raise NotComparable("it does not return a plain tensor")
        self._slots[_info(hidden).allocation] = INPUT
        tape, made = self._cut_tape(), self._made_up(output)
        forward = Forward(tape, made, extras, list(map(self._result, casts)), output.requires_grad)
        if made.slot == INPUT:
            raise NotComparable("it works in place")
        self._shared = [weakref.ref(_info(each)) for each in (hidden, output, *casts)]
        if output.grad_fn is None:
            self._require_only(forward.shared)
        elif hidden.grad_fn is not None:
            output.grad_fn.register_prehook(self._backward_begins)
            ends = _at_position(self._backward_ends, hidden.output_nr)
            hidden.grad_fn.register_prehook(ends)
        elif hidden.requires_grad:  # as in a checkpoint, which runs this backward pass by itself
            leaf = weakref.ref(hidden)
            output.grad_fn.register_prehook(self._backward_begins)
            output.grad_fn.register_prehook(lambda _: self._end_with_graph(leaf))
        self.forward = forward

    def _backward_begins(self, gradients: Sequence[torch.Tensor | None]) -> None:
        if not self.forward or self._condition or len(gradients) != 1 or gradients[0] is None:
            self.forward, self.obstacle = None, "its output does not get one gradient"
            return
        with torch_private.without_function_mode():
            self._condition = condition_of(self.layer, gradients[0])
            self._old_gradients = [weight.grad is not None for weight in self.layer.trained]
            info = storage_info.peek(gradients[0])
        pairs = zip(self.forward.shared, self._shared, strict=True)
        gone = {slot for slot, holder in pairs if holder() is None}
        self._slots = {made: slot for made, slot in self._slots.items() if slot not in gone}
        self._slots[info.allocation if info else None] = OUTPUT_GRADIENT
        self._begin()

    def _end_with_graph(self, leaf: weakref.ref[torch.Tensor]) -> None:
        def end() -> None:
            with torch_private.without_function_mode():
                self._backward_ends(getattr(leaf(), "grad", None))

        torch_private.after_backward(end)

    def _backward_ends(self, gradient: torch.Tensor | None) -> None:
        if self.forward is None or self._condition is None or self.backward:
            return
        with torch_private.without_function_mode():
            try:
                self.backward = self._end_backward(self.forward, gradient)
            except NotComparable as error:
                self.obstacle = str(error)

    def _end_backward(self, forward: Forward, gradient: torch.Tensor | None) -> Backward:
        tape, passed_on = self._cut_tape(), self._made_up(gradient)
        weights = [
            (position, self._made_up(weight.grad))
            for position, weight in enumerate(self.layer.trained)
            if weight.grad is not None and not self._old_gradients[position]
        ]
        left = [passed_on.slot, *(result.slot for _, result in weights)]
        if len(set(left)) < len(left):
            raise NotComparable("its gradients share their memory")
        held_by_checkpoint = [INPUT, OUTPUT_GRADIENT, forward.output.slot]
        self._require_only(left + held_by_checkpoint * self._recomputes)
        freed = {event for event in tape.events if type(event) is int}
        kept = frozenset(at for at, slot in enumerate(forward.shared) if slot in freed)
        return Backward(tape, self._condition, passed_on, weights, kept)

    def _cut_tape(self) -> Tape:
        """Make a tape of what has happened since `_begin`."""
        ticks = (machine.clock.log or [])[self._began[1] :]
        if None in ticks:
            raise NotComparable("it copies to or from the GPU, or waits for all of it")
        events: list[Request | int] = []
        for code, made in machine.journal.events[self._began[0] :]:
            if code == ALLOCATE:
                self._slots[made] = self._count
                self._count += 1
                events.append(self._request(made))
            elif code != FREE:
                raise NotComparable("it uses streams, or calls the allocator")
            elif made in self._slots:
                events.append(self._slots.pop(made))
            else:
                self.frees_others = True
        return Tape(events, ticks)  # type: ignore[arg-type]

    def _request(self, made: Allocation) -> Request:
        module = None
        if made.module:
            if not made.module.startswith(self.layer.name):
                raise NotComparable("its backward pass is mixed with that of other modules")
            if made.site and frames.is_users(made.site[0]):
                raise NotComparable("it runs the job's own code")
            module = made.module[len(self.layer.name) :]
        where = (made.site, module, made.formula, made.kind)
        return Request(made.gpu, made.size, made.stream, made.op, made.shape, made.dtype, *where)

    def _result(self, tensor: torch.Tensor | None) -> Result:
        info = storage_info.peek(tensor) if type(tensor) is torch.Tensor else None
        if tensor is None or info is None or info.allocation not in self._slots:
            raise NotComparable("it passes on a tensor that it did not make")
        if tensor.storage_offset():
            raise NotComparable("it passes on a part of a tensor")
        return Result(self._slots[info.allocation], Layout.of(tensor), info.trust, info.fill)

    def _made_up(self, tensor: torch.Tensor | None) -> Result:
        """The result for a tensor that the job may read, and that so must have no real values."""
        result = self._result(tensor)
        assert tensor is not None
        if result.trust != Trust.INVENTED and not _info(tensor).fake:
            raise NotComparable("it passes on real values")
        return result

    def _require_only(self, slots: list[int]) -> None:
        if not set(slots).issuperset(self._slots.values()):
            raise NotComparable("some of its tensors outlive it")


def _info(tensor: torch.Tensor) -> StorageInfo:
    info = storage_info.peek(tensor)
    assert info is not None
    return info


def _at_position(
    function: Callable[[torch.Tensor | None], None], position: int
) -> Callable[[Sequence[torch.Tensor | None]], None]:
    return lambda gradients: function(gradients[position])
