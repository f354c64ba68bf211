"""Recomputes layers in backward, and keeps what is still saved on the host."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from oomcast.agent.guard import torch_private
from oomcast.agent.guard.state import batch_statistics, setting

_WORTH_MOVING = 4096  # elements
_WRAPPED = ("_fsdp_wrapped_module", "_checkpoint_wrapped_module")


def find_layers(model: Any) -> list[Any]:
    """The blocks of each outermost stack of repeated modules."""
    stack = isinstance(model, (torch.nn.ModuleList, torch.nn.Sequential))
    blocks = [child for child in model.children() if next(child.children(), None) is not None]
    if stack and len(blocks) > (0 if isinstance(model, torch.nn.ModuleList) else 1):
        nested = (torch.nn.ModuleList, torch.nn.ModuleDict)  # these have no forward
        return [
            layer
            for block in blocks
            for layer in (find_layers(block) if isinstance(block, nested) else [block])
        ]
    return [layer for child in blocks for layer in find_layers(child)]


def recomputable(layer: Any) -> Any:
    """The module to recompute, inside any wrapper that gathers its weights. None if the job
    recomputes it already, or if a second pass would update its running statistics twice."""
    while wrapped := next((name for name in _WRAPPED if name in layer._modules), None):
        if "checkpoint" in wrapped:
            return None
        layer = getattr(layer, wrapped)
    if getattr(layer, "gradient_checkpointing", False) or batch_statistics(layer):
        return None
    return layer


@contextlib.contextmanager
def recomputing(layers: list[Any]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for layer in layers:
            forward = functools.partial(_checkpointed, layer.forward)
            stack.enter_context(setting(layer, "forward", forward))
        yield


def _checkpointed(forward: Any, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    # A layer appends to its key-value cache, so the second pass gets the cache as it was.
    before = {name: _frozen(value) for name, value in kwargs.items()}
    passes = 0

    def run(*inputs: Any) -> Any:
        nonlocal passes, kwargs
        passes += 1
        if passes == 1:
            first, kwargs = kwargs, {}
            return forward(*inputs, **first)
        inputs = tuple(_frozen(caches.get(i, value)) for i, value in enumerate(inputs))
        return forward(*inputs, **{name: _frozen(value) for name, value in before.items()})

    caches = {index: _frozen(value) for index, value in enumerate(args) if _is_cache(value)}
    # ZeRO-3 empties a weight after use, which the check of saved shapes would take for a fault.
    return checkpoint(run, *args, use_reentrant=False, determinism_check="none")


def _is_cache(value: Any) -> bool:
    return any("Cache" in kind.__name__ for kind in type(value).__mro__)


def _frozen(value: Any) -> Any:
    """A copy of a cache that shares its tensors; anything else as it is."""
    if not _is_cache(value):
        return value
    twin = copy.copy(value)
    for name, item in vars(value).items():
        if type(item) is list:
            vars(twin)[name] = [_frozen(element) for element in item]
        else:
            vars(twin)[name] = dict(item) if type(item) is dict else _frozen(item)
    return twin


def offloading() -> Any:
    def pack(tensor: Any) -> tuple[Any, Any]:
        owner = torch_private.base(tensor)
        activation = not owner.is_leaf and type(tensor) is torch.Tensor
        if activation and tensor.numel() >= _WORTH_MOVING and 0 not in tensor.stride():
            return tensor.detach().to("cpu"), tensor.device
        # A weight stays itself: ZeRO 3 frees it by replacing its data, which an alias would keep.
        return tensor if tensor.is_leaf else tensor.detach(), None

    def unpack(packed: tuple[Any, Any]) -> Any:
        tensor, device = packed
        return tensor if device is None else tensor.to(device)

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)
