"""Finds the source line of a leak, by noting where each tensor of one step was made."""

from __future__ import annotations

import collections
import weakref
from collections.abc import Callable, Mapping, Sequence

import torch
from torch.overrides import TorchFunctionMode

from oomcast.agent import frames
from oomcast.agent.guard.session import summarise
from oomcast.common import debug
from oomcast.common.capture.memory import TensorInfo

_GRAPH_BYTES = 2**20  # a guess at what the autograd graph behind a tensor has saved


class OriginTracker(TorchFunctionMode):
    """While it is on, remembers the line that makes each tensor.

    That slows a step down, so it is on for only one step, and only once a leak is certain.
    """

    def __init__(self) -> None:
        super().__init__()
        self.fault: str | None = None  # the first error of our own, if a tensor was missed by one
        self._made: dict[int, tuple[weakref.ref[torch.Tensor], str]] = {}

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        result = func(*args, **(kwargs or {}))
        try:
            is_attribute = getattr(func, "__name__", "") == "__get__"
            is_in_place = bool(args) and result is args[0]
            if isinstance(result, torch.Tensor) and not is_attribute and not is_in_place:
                self._made[id(result)] = (weakref.ref(result), frames.running_line())
        except Exception as error:  # A fault in watching must not stop the job.
            if self.fault is None:
                self.fault = summarise(error)
                debug.caught("noting where a tensor was made", error)
        return result

    def survivor(self) -> tuple[TensorInfo, torch.Tensor] | None:
        """The likeliest leak: the largest live tensor of the line whose tensors hold the most."""
        by_site = collections.defaultdict(list)
        for reference, site in self._made.values():
            if (tensor := reference()) is not None and tensor.is_cuda:
                by_site[site].append(tensor)
        if not by_site:
            return None
        site = max(by_site, key=lambda site: sum(map(_bytes_held, by_site[site])))
        tensor = max(by_site[site], key=_bytes_held)
        size = tensor.numel() * tensor.element_size()
        info = TensorInfo(size, "activations", list(tensor.shape), str(tensor.dtype), site=site)
        return info, tensor


def _bytes_held(tensor: torch.Tensor) -> int:
    """A tensor's own bytes. A small one that still has its graph also holds all that it saved."""
    return tensor.numel() * tensor.element_size() + (_GRAPH_BYTES if tensor.grad_fn else 0)
