"""Swaps a transformers model's eager attention for PyTorch's fused kernel, where they agree."""

from __future__ import annotations

import contextlib
import inspect
import sys
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import TYPE_CHECKING

import torch

from oomcast.agent.guard.state import UnsuitableError
from oomcast.agent.patching import setting

if TYPE_CHECKING:
    from transformers import PretrainedConfig

# The function of transformers that decides whether grouped keys go to the kernel unrepeated.
_USES_GQA = "use_gqa_in_sdpa"


def eager_configs(model: torch.nn.Module) -> list[PretrainedConfig]:
    """The configs under which the model computes attention scores in full."""
    return _configs(model, "eager")


def _configs(model: torch.nn.Module, kernel: str) -> list[PretrainedConfig]:
    """Each config in the model whose attention implementation is `kernel`."""
    configs = {id(c): c for m in model.modules() if (c := vars(m).get("config")) is not None}
    return [c for c in configs.values() if getattr(c, "_attn_implementation", None) == kernel]


def unfused_configs(model: torch.nn.Module) -> list[PretrainedConfig]:
    """The configs that ask for SDPA, and get its math kernel, which holds all the scores.

    Of the fused kernels, only those for half precision on Ampere and later take grouped keys, and
    transformers passes grouped keys on regardless.
    """
    weights = next((p for p in model.parameters() if p.is_floating_point()), None)
    if weights is None or not weights.is_cuda or not hasattr(_sdpa_module(), _USES_GQA):
        return []
    autocasts = any("_original_forward" in vars(module) for module in model.modules())
    half = autocasts or weights.dtype != torch.float32
    if half and torch.cuda.get_device_capability(weights.device) >= (8, 0):
        return []
    return [
        config
        for config in _configs(model, "sdpa")
        if 0 < (getattr(config, "num_key_value_heads", 0) or 0) < config.num_attention_heads
    ]


def _sdpa_module() -> ModuleType | None:
    return sys.modules.get("transformers.integrations.sdpa_attention")


def swappable_configs(model: torch.nn.Module) -> list[PretrainedConfig]:
    """The configs with eager attention under which SDPA gives the same result."""
    return [config for config in eager_configs(model) if _swappable(model, config)]


def _swappable(model: torch.nn.Module, config: PretrainedConfig) -> bool:
    if getattr(config, "attn_logit_softcapping", None) or getattr(config, "output_attentions", 0):
        return False
    users = [module for module in model.modules() if vars(module).get("config") is config]
    support = [m._supports_sdpa for m in users if hasattr(m, "_supports_sdpa")]
    attentions = [m for m in users if "Attention" in type(m).__name__]
    return bool(support and all(support) and attentions and all(map(_dispatches, attentions)))


def _dispatches(module: torch.nn.Module) -> bool:
    """Whether an attention layer looks up its kernel in the config at each call.

    In older and remote code the config picks only the mask, and eager attention that is given the
    fused kernel's mask would not be causal. This reads bytecode, so it has a canary test.
    """
    forward = inspect.unwrap(type(module).forward)
    eager = forward.__globals__.get("eager_attention_forward")
    stock = getattr(eager, "__module__", "").startswith("transformers.")
    return stock and "ALL_ATTENTION_FUNCTIONS" in forward.__code__.co_names


@contextlib.contextmanager
def fused_attention(model: torch.nn.Module, configs: Sequence[PretrainedConfig]) -> Iterator[None]:
    """Switch these configs to SDPA during a pass. A call that needs the scores is refused."""

    def check(module: object, args: object, kwargs: dict[str, object]) -> None:
        if kwargs.get("output_attentions") or kwargs.get("head_mask") is not None:
            raise UnsuitableError("fused")

    with contextlib.ExitStack() as stack:
        if hasattr(_sdpa_module(), _USES_GQA):  # Repeated keys suit every fused kernel.
            stack.enter_context(setting(_sdpa_module(), _USES_GQA, lambda *_, **__: False))
        for config in configs:
            stack.enter_context(setting(config, "_attn_implementation_internal", "sdpa"))
        for module in model.modules():
            if hasattr(module, "_supports_sdpa") or module is model:
                stack.enter_context(module.register_forward_pre_hook(check, with_kwargs=True))
        yield
