"""Mends a leak from outside: after each step, what a container holds moves to the CPU."""

from __future__ import annotations

import inspect
import sys
from collections import deque
from collections.abc import Iterator
from typing import Any

from oomcast.agent.overrides.requested import RequestedChanges


def install(requested: RequestedChanges) -> None:
    if "release" not in requested:
        return
    from torch.optim.optimizer import register_optimizer_step_post_hook

    name = requested.changes["release"].rpartition(".")[2]

    def release(*_: Any) -> None:
        for container in _reachable(name):
            requested.take("release")
            keys = list(container) if isinstance(container, dict) else range(len(container))
            for key in keys:
                container[key] = _on_cpu(container[key])

    register_optimizer_step_post_hook(release)


def _reachable(name: str) -> Iterator[Any]:
    """Containers of that name among the running functions' variables, and their attributes."""
    import torch

    frame: Any = sys._getframe(2)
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


def _on_cpu(value: Any) -> Any:
    import torch

    if isinstance(value, torch.Tensor):
        return value.detach().cpu()
    if type(value) in (list, tuple):
        return type(value)(map(_on_cpu, value))
    if type(value) is dict:
        return {key: _on_cpu(item) for key, item in value.items()}
    return value
