"""Unsloth's `fast_inference`, whose model is made of the engine's own weights.

Unsloth's `load_vllm` runs as it is, and chooses the engine's arguments. Only the step that takes
the weights out of the real engine is replaced: the model is loaded where the engine had them.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from oomcast.agent import patching
from oomcast.agent.virtual_gpu.vllm import api
from oomcast.agent.virtual_gpu.vllm.engine import Engine, current_gpu


def patch(module: ModuleType) -> None:
    """Patch `unsloth_zoo.vllm_utils`."""
    for name in ("patch_vllm", "patch_vllm_compute_dtype", "unpatch_vllm_compute_dtype"):
        patching.replace(module, name, lambda *_, **__: None)  # These change vLLM's internals.
    patching.replace(module, "load_lora", lambda *_, **__: api.Arguments())
    patching.replace(module, "get_vllm_state_dict", _take_weights)
    patching.replace(module, "convert_vllm_to_huggingface", _load_model)
    patching.wrap(module, "load_vllm")(_start_engine)


def _start_engine(original: Callable[..., Any], *args: object, **kwargs: object) -> object:
    given = inspect.signature(original).bind(*args, **kwargs)
    given.apply_defaults()
    # Unsloth's share is of the memory that is free, and it gives vLLM the share of the whole.
    Engine.asked_share = given.arguments["gpu_memory_utilization"]
    try:
        return original(*args, **kwargs)
    finally:
        Engine.asked_share = None


def _take_weights(llm: api.LLM, *args: object, **kwargs: object) -> tuple[None, api.LLM]:
    return None, llm


def _load_model(
    llm: api.LLM, config: Any, dtype: torch.dtype, bnb_config: object = None, **_: object
) -> object:
    import transformers

    llm.llm_engine.engine.hand_over_weights()
    has_images = config.get_text_config() is not config
    kind = "AutoModelForImageTextToText" if has_images else "AutoModelForCausalLM"
    quantization = {"quantization_config": bnb_config} if bnb_config else {}
    return getattr(transformers, kind).from_pretrained(
        config.name_or_path,
        config=config,
        torch_dtype=dtype,
        device_map=current_gpu(),
        **quantization,
    )
