"""Finds the line that makes what a step leaves behind, by following one step's tensors."""

from __future__ import annotations

import collections
import contextlib
import weakref
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from oomcast.agent import frames
from oomcast.common.capture.memory import TensorInfo


class OriginTracker(TorchFunctionMode):
    """Slows a step down, so it is on for only one, and only once a leak is certain."""

    def __init__(self) -> None:
        super().__init__()
        self._made: dict[int, tuple[weakref.ref[Any], str]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        with contextlib.suppress(Exception):  # a fault in watching never costs the job
            is_new = getattr(func, "__name__", "") != "__get__" and not (args and result is args[0])
            if isinstance(result, torch.Tensor) and is_new:
                self._made[id(result)] = (weakref.ref(result), frames.running_line())
        return result

    def survivor(self) -> tuple[TensorInfo, Any] | None:
        """The largest tensor from the line whose tensors hold the most, and the tensor itself."""
        by_site = collections.defaultdict(list)
        for reference, site in self._made.values():
            if (tensor := reference()) is not None and tensor.is_cuda:
                by_site[site].append(tensor)
        if not by_site:
            return None
        # A small tensor that still has its graph holds all that the graph has saved.
        site = max(by_site, key=lambda site: sum(map(_weight, by_site[site])))
        tensor = max(by_site[site], key=_weight)
        size, dtype = tensor.numel() * tensor.element_size(), str(tensor.dtype)
        return TensorInfo(size, "activations", list(tensor.shape), dtype, site=site), tensor


def _weight(tensor: Any) -> int:
    return int(tensor.numel() * tensor.element_size()) + (2**20 if tensor.grad_fn else 0)
