"""One micro-batch as the guard sees it, and what must be put back before it is run again."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from oomcast.agent.guard import nested, torch_private
from oomcast.agent.guard.state import RandomState, UnsuitableError

_WORTH_COPYING = 2**20  # bytes; a larger input is only checked for changes in place
_DEPTH = 3  # TRL keeps its metrics as lists in a dict of dicts
_MAX_ENTRIES = 256  # a larger dict is data, and not a tally


@dataclass
class MicroBatch:
    batch: Any
    # Forward and backward with the loss times a weight, which is returned. The flag says that
    # no more of this micro-batch follows.
    run: Callable[[Any, float, bool], Any]
    forward: Callable[[Any], Any]  # the loss that `run` would differentiate
    constant: Any = None  # the step's count of labels, if the loss is given one
    owner: Any = None  # the object on which `run` may keep tallies
    place: int | None = None  # back from -1 among the batches fetched; None in a Trainer


class BatchBackup:
    """A batch as it was before the job's code could change it."""

    def __init__(self, batch: Any) -> None:
        self._batch = _copy(batch)
        self._versions = [torch_private.version(t) for t in nested.tensors(self._batch)]

    @property
    def intact(self) -> bool:
        return self._versions == [torch_private.version(t) for t in nested.tensors(self._batch)]

    def batch(self) -> Any:
        return _copy(self._batch)


def _copy(batch: Any) -> Any:
    def copied(value: Any) -> Any:
        small = torch.is_tensor(value) and nested.size_in_bytes(value) <= _WORTH_COPYING
        return value.clone() if small else value

    return nested.rebuild(batch, [copied(value) for _, value in nested.leaves(batch)])


class StateSnapshot:
    """Random state, running statistics, and the counters and logs that a trainer keeps."""

    def __init__(self, devices: Sequence[int], statistics: Sequence[Any], owner: Any) -> None:
        self._random, self._owner = RandomState(devices), owner
        self._buffers = [(b, b.clone()) for module in statistics for b in module.buffers()]
        own = vars(owner) if owner is not None else {}
        self._numbers = {name: v for name, v in own.items() if type(v) in (int, float)}
        self._lengths = {id(log): len(log) for log in self._logs()}

    def _logs(self) -> Iterator[list[Any]]:
        for holder in (self._owner, type(self._owner)) if self._owner is not None else ():
            yield from _lists(vars(holder).values(), _DEPTH)

    def restore(self, logs: bool = True) -> None:
        self._random.restore()
        for buffer, value in self._buffers:
            buffer.copy_(value)
        if self._owner is not None:
            own = vars(self._owner)
            for name in [name for name in own if name not in self._numbers]:
                if type(own[name]) in (int, float) and hasattr(type(self._owner), name):
                    del own[name]  # a counter that starts from its class's value
            own.update(self._numbers)
        for log in self._logs() if logs else ():
            del log[self._lengths.get(id(log), len(log)) :]


def _lists(values: Any, depth: int) -> Iterator[list[Any]]:
    for value in values:
        kind = type(value)
        if kind is list:
            yield value
        elif depth and kind in (dict, collections.defaultdict) and len(value) <= _MAX_ENTRIES:
            yield from _lists(value.values(), depth - 1)


@contextlib.contextmanager
def on_update(action: Callable[[], None]) -> Iterator[None]:
    """Calls `action` before any optimizer's step."""
    with register_optimizer_step_pre_hook(lambda *_: action()):
        yield


def refuse_update() -> None:
    raise UnsuitableError("split")
