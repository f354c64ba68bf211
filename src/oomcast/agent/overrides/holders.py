"""Applies the setting `release`, which mends a leak.

After each optimizer step, the tensors in the named container are detached and moved to the CPU.
"""

from __future__ import annotations

import inspect
import sys
from collections import deque
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from oomcast.agent import pytree
from oomcast.agent.overrides.requested import RequestedChanges


def install(requested: RequestedChanges) -> None:
    if "release" not in requested:
        return
    name = requested.changes["release"].rpartition(".")[2]

    def release(*_: object) -> None:
        for container in _reachable(name):
            requested.take("release")
            keys = list(container) if isinstance(container, dict) else range(len(container))
            for key in keys:
                container[key] = pytree.map_tensors(container[key], lambda t: t.detach().cpu())

    register_optimizer_step_post_hook(release)


def _reachable(name: str) -> Iterator[Any]:
    """Find the containers of this name among the variables of the running functions.

    The attributes of their local variables are searched too.
    """
    frame: FrameType | None = sys._getframe(2)
    found = {}
    while frame is not None:
        variables = {**frame.f_globals, **frame.f_locals}
        owners = [v for v in frame.f_locals.values() if not isinstance(v, torch.Tensor)]
        attributes = [inspect.getattr_static(owner, name, None) for owner in owners]
        for value in (variables.get(name), *attributes):
            if isinstance(value, (list, dict, deque)):
                found[id(value)] = value
        frame = frame.f_back
    return iter(found.values())
