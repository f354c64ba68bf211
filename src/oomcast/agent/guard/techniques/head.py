"""Finds a model's output layer, and makes it return lazy logits for a while."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from oomcast.agent.guard.state import autocast_dtype, setting
from oomcast.agent.guard.techniques.chunked_loss import Head
from oomcast.agent.guard.techniques.logits import Family, LazyLogits


def find_heads(model: Any) -> list[Any]:
    """The plain linear layers that map onto a vocabulary. A fused loss never calls them."""
    embeddings = [m for m in model.modules() if isinstance(m, torch.nn.Embedding)]
    sizes = {max((m.num_embeddings for m in embeddings), default=0)}
    with contextlib.suppress(AttributeError, NotImplementedError):
        sizes.add(model.get_output_embeddings().out_features)
    repeated = {
        id(inner)
        for module in model.modules()
        if isinstance(module, torch.nn.ModuleList) and len(module) > 1
        for inner in module.modules()
    }
    return [
        module
        for name, module in model.named_modules()
        if type(module) is torch.nn.Linear
        and module.out_features in sizes
        and id(module) not in repeated
        and "lora_" not in name
        and _is_plain(module)
    ]


def _is_plain(layer: Any) -> bool:
    attributes = vars(layer)
    replaced = "forward" in attributes and "_old_forward" not in attributes
    return not replaced and type(layer.weight) is torch.nn.Parameter and not layer.weight.is_meta


@contextlib.contextmanager
def lazy_heads(heads: list[Any], tile: int, training: bool = True) -> Iterator[list[Family]]:
    """Logits that outlive the block are made at its end if their weight is going to change."""
    families: list[Family] = []
    returned: list[weakref.ref[LazyLogits]] = []

    def forward(layer: Any, input: Any) -> Any:
        dtype = autocast_dtype(input.device.type) or input.dtype
        usual = input.dim() > 1 and dtype != torch.float64 and type(input) is torch.Tensor
        if not usual:
            return torch.nn.Linear.forward(layer, input)
        logits = LazyLogits.over(input, Head(layer.weight, layer.bias, dtype, tile=tile), dtype)
        returned.append(weakref.ref(logits))
        families.append(logits.family)
        return logits

    with contextlib.ExitStack() as stack:
        for layer in heads:
            # accelerate's device map wraps `forward`, and calls the layer's own by another name
            name = "_old_forward" if "_old_forward" in vars(layer) else "forward"
            stack.enter_context(setting(layer, name, functools.partial(forward, layer)))
        yield families
    for logits in [ref() for ref in returned if training]:
        if logits is not None and not logits.made and logits.head.trains:
            logits.dense()
