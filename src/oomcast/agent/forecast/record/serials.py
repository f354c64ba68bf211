"""Numbers the job's models and optimizers, so that each has templates of its own."""

from __future__ import annotations

import itertools
import weakref

import torch

_serials: dict[int, int] = {}  # by the id of each owner that is alive
_next = itertools.count(1)


def serial_of(owner: object) -> int:
    """Return a number for a model or an optimizer, and 0 for anything else.

    `id` would not do: a new model often gets the id of the one that it replaces.
    """
    if not isinstance(owner, torch.nn.Module | torch.optim.Optimizer):
        return 0
    if id(owner) not in _serials:
        _serials[id(owner)] = next(_next)
        weakref.finalize(owner, _serials.pop, id(owner)).atexit = False
    return _serials[id(owner)]
