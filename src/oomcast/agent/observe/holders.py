"""Names the variable that keeps a leaked tensor alive, as the user would find it in their code."""

from __future__ import annotations

import collections
import gc
import inspect
import sys
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from oomcast.agent import collector

MAX_DEPTH = 4  # containers within containers
MAX_WIDTH = 16  # containers followed at each depth; each depth is one scan of the heap
CONTAINERS = (list, tuple, dict, set, collections.deque)


class Holder(NamedTuple):
    """A variable or an attribute from which a tensor can be reached."""

    name: str  # such as `LoggingTrainer.history (list)`
    capacity: int | None = None  # the `maxlen` of a deque, which cannot grow past it


def holder_of(tensors: list[object]) -> Holder | None:
    """The nearest attribute, global or local variable from which one of the tensors is reached."""
    collector.thaw()
    level: Sequence[object] = tensors
    capacity = None
    ours = {id(tensors)}
    for _ in range(MAX_DEPTH):
        if not level:
            return None
        wanted = {id(each): each for each in level}
        arguments = tuple(level)
        ours |= {id(wanted), id(arguments), id(level)}
        referrers = [each for each in gc.get_referrers(*arguments) if id(each) not in ours]
        ours.add(id(referrers))
        for owner, variables in _namespaces(referrers):
            for name, value in variables.items():
                if id(value) in wanted:
                    capacity = capacity or getattr(value, "maxlen", None)
                    return Holder(f"{owner}{name} ({type(value).__name__})", capacity)
        capacity = capacity or next(filter(None, (getattr(e, "maxlen", 0) for e in level)), None)
        level = [each for each in referrers if isinstance(each, CONTAINERS)][:MAX_WIDTH]
    return None


def _namespaces(referrers: list[object]) -> Iterator[tuple[str, Mapping[str, object]]]:
    """The namespaces that may name one of these objects, each with the prefix for its names."""
    dictionaries = tuple(each for each in referrers if type(each) is dict)
    owners = gc.get_referrers(*dictionaries) if dictionaries else []
    for owner in (*referrers, *owners):
        if isinstance(owner, type):
            yield f"{owner.__name__}.", vars(owner)
        elif isinstance(owner, types.ModuleType):
            yield "" if owner.__name__ == "__main__" else f"{owner.__name__}.", vars(owner)
        elif not isinstance(owner, (*CONTAINERS, types.FunctionType)) and hasattr(
            owner, "__dict__"
        ):
            yield f"{type(owner).__name__}.", vars(owner)
    frame: types.FrameType | None = sys._getframe()
    while frame is not None:
        if not frame.f_globals.get("__name__", "").startswith(("oomcast.", "torch.")):
            yield "", _locals_of(frame)
        frame = frame.f_back


def _locals_of(frame: types.FrameType) -> dict[str, object]:
    """A frame's local variables.

    Before Python 3.13, reading them leaves a snapshot on the frame that would keep its tensors
    alive, so the snapshot is cleared.
    """
    snapshot = frame.f_locals
    variables = dict(snapshot)
    if (
        sys.version_info < (3, 13)
        and frame.f_code.co_flags & inspect.CO_OPTIMIZED
        and sys.gettrace() is None
    ):
        snapshot.clear()
    return variables
