"""Swaps a transformers model's eager attention for PyTorch's fused kernel, where they agree."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

from oomcast.guard.state import UnsuitableError, setting


def eager_configs(model: Any) -> list[Any]:
    """The configs under which the model computes attention scores in full."""
    configs = {id(c): c for m in model.modules() if (c := vars(m).get("config")) is not None}
    return [c for c in configs.values() if getattr(c, "_attn_implementation", None) == "eager"]


def swappable_configs(model: Any) -> list[Any]:
    return [config for config in eager_configs(model) if _swappable(model, config)]


def _swappable(model: Any, config: Any) -> bool:
    if getattr(config, "attn_logit_softcapping", None) or getattr(config, "output_attentions", 0):
        return False
    users = [module for module in model.modules() if vars(module).get("config") is config]
    support = [m._supports_sdpa for m in users if hasattr(m, "_supports_sdpa")]
    attentions = [m for m in users if "Attention" in type(m).__name__]
    return bool(support and all(support) and attentions and all(map(_dispatches, attentions)))


def _dispatches(module: Any) -> bool:
    """Whether the config picks the kernel at each call. In older and remote code it picks only
    the mask, and eager attention given the fused kernel's mask would not be causal."""
    forward = inspect.unwrap(type(module).forward)
    eager = forward.__globals__.get("eager_attention_forward")
    stock = getattr(eager, "__module__", "").startswith("transformers.")
    return stock and "ALL_ATTENTION_FUNCTIONS" in forward.__code__.co_names


@contextlib.contextmanager
def fused_attention(model: Any, configs: list[Any]) -> Iterator[None]:
    def check(module: Any, args: Any, kwargs: dict[str, Any]) -> None:
        if kwargs.get("output_attentions") or kwargs.get("head_mask") is not None:
            raise UnsuitableError("fused")

    with contextlib.ExitStack() as stack:
        for config in configs:
            stack.enter_context(setting(config, "_attn_implementation_internal", "sdpa"))
        for module in model.modules():
            if hasattr(module, "_supports_sdpa") or module is model:
                stack.enter_context(module.register_forward_pre_hook(check, with_kwargs=True))
        yield
