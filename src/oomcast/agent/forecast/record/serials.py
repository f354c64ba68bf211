"""Numbers the job's models and optimizers, so that each has templates of its own."""

from __future__ import annotations

import itertools

import torch
from torch.utils.weak import WeakIdKeyDictionary

_serials, _next = WeakIdKeyDictionary(), itertools.count(1)


def serial_of(owner: object) -> int:
    """Return a number for a model or an optimizer, and 0 for anything else.

    `id` would not do: a new model often gets the id of the one that it replaces.
    """
    if not isinstance(owner, torch.nn.Module | torch.optim.Optimizer):
        return 0
    return int(_serials.get(owner) or _serials.setdefault(owner, next(_next)))
