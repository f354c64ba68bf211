"""Finds a model's lists of layers, and sends their calls in an executed span through a `Pass`."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Hashable, Iterator

import torch

from oomcast.agent import patching
from oomcast.agent.forecast.layers import inheritance, likeness
from oomcast.agent.forecast.layers.inheritance import Alike
from oomcast.agent.forecast.layers.likeness import Mode, NotComparable
from oomcast.agent.forecast.layers.passes import MIN_GROUP, Group, Pass
from oomcast.agent.forecast.layers.tapes import Layer
from oomcast.agent.forecast.record.owners import models
from oomcast.agent.forecast.record.spans import Span, SpanRecorder
from oomcast.agent.virtual_gpu import torch_private
from oomcast.agent.virtual_gpu.kernels import autocast
from oomcast.agent.virtual_gpu.machine import machine
from oomcast.agent.virtual_gpu.thread_state import tls
from oomcast.common import debug
from oomcast.common.capture.job import AlikeLayers

MAX_VAIN_SPANS = 4  # in a row in which no layer was played, after which a list is left alone
Call = Callable[..., object]
Descriptions = tuple[Hashable, ...]  # of each layer of a list


class _Stack:
    """One list of layers, and what is known of it in each mode."""

    def __init__(self, layers: torch.nn.ModuleList, inherited: dict[str, Alike]) -> None:
        self.layers = [weakref.ref(layer) for layer in layers]
        self.name = f"{len(layers)} x {type(layers[0]).__name__}"
        self.groups: dict[tuple[Mode, Descriptions], list[Group]] = {}
        self.alike: Alike | None = None  # in every pass that executed them all
        self.inherited = inherited.get(self.name, [])
        self.modes: set[Mode] = set()  # in which a pass has ended
        self.vain_spans = 0
        self.latest: dict[Mode, _OpenPass] = {}
        self.passes: list[_OpenPass] = []  # of the span under way
        self.cast_in: dict[int, int] = {}  # by position, the autocast block that has its casts
        self.obstacles: set[str] = set()  # why some layers of this span could not be compared

    def describe(self, position: int) -> Hashable:
        """A layer that cannot be compared gets a description that no other has."""
        layer = self.layers[position]()
        try:
            with torch_private.without_function_mode():
                return None if layer is None else likeness.describe_layer(layer)
        except NotComparable as error:
            self.obstacles.add(str(error))
            return ("alone", position)


class _OpenPass:
    """A pass, with the descriptions of its layers. A first call may change those, once."""

    def __init__(self, stack: _Stack, mode: Mode) -> None:
        self.mode = mode
        self.descriptions = list(map(stack.describe, range(len(stack.layers))))
        groups = stack.groups.get((mode, tuple(self.descriptions)))
        self.inherits = mode not in stack.modes
        if self.inherits:
            groups = inheritance.groups_for(stack.inherited, self.descriptions, mode) or None
        self.run = Pass(
            groups, lambda position: stack.describe(position) == self.descriptions[position]
        )


class LayerReuse:
    """Plays the layers that repeat others, until anything casts doubt on one that it has played.

    It cannot go back. So `failed` is then set, and the job is launched again without it.
    """

    def __init__(self, recorder: SpanRecorder) -> None:
        self.failed = False
        self._recorder = recorder
        self._stacks: list[_Stack] = []
        self._has_given_up = False
        self._called: list[Layer] = []  # in the span under way
        self._in_layer = self._has_played = False
        self._saving_hooks: list[object] = []  # the `saved_tensors_hooks` that have been entered

    @property
    def _is_on(self) -> bool:
        """The request is read each time, since a copy of this process may be given another one."""
        asked = self._recorder.request.revisit
        # After a launch that executes every step, none follows.
        is_plain = asked.every_layer or asked.every_step or asked.raises_oom
        return self._recorder.may_skip and not (is_plain or self._has_given_up)

    def install(self) -> None:
        if not self._is_on:
            return
        models.on_new_root.append(self._find_stacks)
        self._recorder.before_span.append(self._span_begins)
        self._recorder.after_span.append(self._span_ended)

        @patching.wrap(torch.autograd.graph.saved_tensors_hooks, "__enter__")
        def _(original: Call, hooks: object) -> object:
            self._saving_hooks.append(hooks)
            return original(hooks)

        @patching.wrap(torch.autograd.graph.saved_tensors_hooks, "__exit__")
        def _(original: Call, *args: object) -> object:
            del self._saving_hooks[-1:]
            return original(*args)

    def record(self) -> AlikeLayers | None:
        """Return what the trials of fixes may take from this forecast."""
        lists: dict[str, Alike] = {}
        for stack in self._stacks:  # Two models of one kind, such as a teacher, share a name.
            lists[stack.name] = inheritance.narrowed(lists.get(stack.name), stack.alike or [])
        return AlikeLayers(lists) if self._is_on and any(lists.values()) else None

    def _find_stacks(self, root: torch.nn.Module) -> None:
        for layers in _lists_in(root):
            weights = [id(weight) for layer in layers for weight in layer.parameters()]
            is_known = any(stack.layers[0]() is layers[0] for stack in self._stacks)
            if weights and len(set(weights)) == len(weights) and not is_known:
                self._stacks.append(stack := _Stack(layers, self._recorder.request.alike_layers))
                for position, layer in enumerate(layers):
                    models.around[id(layer)] = functools.partial(self._call, stack, position)

    def _span_begins(self, span: Span) -> None:
        # A sharded or replicated layer has hooks in C++. At the limit, any request may raise.
        has_ranks = torch.distributed.is_available() and torch.distributed.is_initialized()
        is_plain = not (machine.enforce or has_ranks)
        if self._is_on and is_plain and span.ran is not None and span.kind != "update":
            machine.clock.log = []

    def _call(
        self,
        stack: _Stack,
        position: int,
        original: Call,
        module: torch.nn.Module,
        /,
        *args: object,
        **kwargs: object,
    ) -> object:
        execute = functools.partial(original, module, *args, **kwargs)
        is_watched = machine.clock.log is not None and stack.vain_spans < MAX_VAIN_SPANS
        if self._in_layer or not is_watched or stack.layers[position]() is not module:
            return execute()
        if stack.cast_in.get(position) == autocast.blocks_ended:
            self._give_up("a layer is called twice in one autocast block", self._has_played)
        hidden, mode = args[0] if args else None, self._mode()
        if mode is None or not self._is_on or not isinstance(hidden, torch.Tensor):
            return execute()
        try:
            with torch_private.without_function_mode():
                arguments = likeness.describe_arguments(hidden, args[1:], kwargs)
                trained = likeness.trained_weights(module)
        except NotComparable as error:
            stack.obstacles.add(str(error))
            return execute()
        current = self._pass_for(stack, mode, position)
        self._in_layer, casts = True, autocast.count_casts()
        try:
            layer = Layer(position, machine.journal.module, trained)
            self._called.append(layer)
            result = current.run.call(layer, arguments, hidden, execute)
        finally:
            self._in_layer = False
        if autocast.count_casts() > casts:
            stack.cast_in[position] = autocast.blocks_ended
        if current.run.groups is None:
            current.descriptions[position] = stack.describe(position)
        return result

    def _mode(self) -> Mode | None:
        """Return the mode of a call that is made now, or None if that is not ours to play.

        A checkpoint's recomputation is such a call, if the checkpoint is not reentrant: that
        belongs to the tape of the layer's backward pass.
        """
        hooks = self._saving_hooks
        if len(hooks) > 1 or not all(map(torch_private.is_checkpoint_hook, hooks)):
            return None
        if torch_private.has_global_hooks() or torch_private.has_further_modes():
            return None
        precision = autocast.dtype() if torch.is_autocast_enabled() else None
        grad_modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        return Mode(*grad_modes, tls.backward, bool(hooks), precision)

    def _pass_for(self, stack: _Stack, mode: Mode, position: int) -> _OpenPass:
        current = stack.latest.get(mode)
        if current is None or position in current.run.positions:
            current = stack.latest[mode] = _OpenPass(stack, mode)
            stack.passes.append(current)
        return current

    def _span_ended(self) -> None:
        if machine.clock.log is None:
            return
        machine.clock.log = None
        while self._called:  # The calls lie in reference cycles, which must not hold a model.
            self._called.pop().trained.clear()
        for stack in self._stacks:
            passes, stack.passes, stack.latest = stack.passes, [], {}
            for each in passes:
                stack.modes.add(each.mode)
                if each.run.groups is None:
                    self._learn(stack, each)
                elif doubt := each.run.doubt():
                    self._give_up(doubt, True)
                elif each.inherits and each.run.played:
                    descriptions = tuple(each.descriptions)
                    stack.groups[each.mode, descriptions] = list(each.run.extended(descriptions))
            if any(each.run.played for each in passes):
                self._has_played, stack.vain_spans = True, 0
            elif passes or stack.obstacles:
                stack.vain_spans += 1
                for reason in sorted(stack.obstacles):
                    debug.log("schedule", f"some layer must be executed, because {reason}")
            stack.obstacles.clear()

    def _learn(self, stack: _Stack, done: _OpenPass) -> None:
        descriptions = tuple(done.descriptions)
        if groups := done.run.learn(descriptions):
            stack.groups[done.mode, descriptions] = groups
        stack.alike = inheritance.narrowed(stack.alike, (group.positions for group in groups))
        stack.obstacles |= done.run.obstacles()
        spared = sum(len(group.middle) for group in groups)
        debug.log(
            "schedule", f"{spared} of {len(descriptions)} layers can be played in such a pass"
        )

    def _give_up(self, reason: str, failed: bool) -> None:
        debug.log("schedule", f"every layer must be executed, because {reason}")
        self._has_given_up, self.failed = True, self.failed or failed


def _lists_in(module: torch.nn.Module) -> Iterator[torch.nn.ModuleList]:
    """The outermost lists of modules that are long enough to gain from."""
    if isinstance(module, torch.nn.ModuleList) and len(module) > MIN_GROUP:
        yield module
    else:
        for child in module.children():
            yield from _lists_in(child)
