"""Unsloth: its training runs as it is. We stand in only for what needs real weights.

An export reads the base model's 16-bit weights, which a dry run does not have. One to GGUF would
also download and build llama.cpp.
"""

from __future__ import annotations

import copy
import inspect
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from oomcast.agent import patching
from oomcast.agent.virtual_gpu.machine import machine
from oomcast.agent.virtual_gpu.stubs import quantized
from oomcast.common.catalog.frameworks import UNSLOTH_EXPORTS, UNSLOTH_LOADERS


def install() -> None:
    @patching.when_imported("unsloth.save")
    def _(module: ModuleType) -> None:
        for name in UNSLOTH_EXPORTS:
            patching.wrap(module, name, optional=True)(_export)

    @patching.when_imported("unsloth.models.loader")
    def _(module: ModuleType) -> None:
        for loader in filter(None, map(vars(module).get, UNSLOTH_LOADERS)):
            patching.wrap(loader, "from_pretrained")(_note_4_bits)

    # GRPO computes a prompt once for all the rows that have it. In a forecast every row has the
    # same prompt, so that would save memory which the real job does not.
    @patching.when_imported("unsloth.utils.prefix_grouper")
    def _(module: ModuleType) -> None:
        patching.wrap(module, "build_group_layout", optional=True)(lambda *_, **__: None)

    for package in ("unsloth", "unsloth_zoo"):
        patching.when_imported(f"{package}.tokenizer_utils")(_trust_the_embeddings)


def paged_layers(model: torch.nn.Module) -> list[torch.nn.Module]:
    """The attention layers that hold a KV cache of Unsloth's own, while it generates."""
    return [module for module in model.modules() if "paged_attention" in vars(module)]


def grow_cache(model: torch.nn.Module, cache: list[Any], tokens: int) -> None:
    """Have the next token find Unsloth's KV cache longer by `tokens`.

    Its keys and values are views of each layer's buffer. A layer without one makes it anew, for
    keys of the length that it is given, so these need no memory of their own.
    """
    for index, (keys, _) in enumerate(cache):
        *leading, length, size = keys.shape
        longer = keys.new_empty(()).expand(*leading, length + tokens, size)
        cache[index] = (longer, longer)
    for layer in paged_layers(model):
        del layer.paged_attention, layer.paged_attention_K, layer.paged_attention_V


def _note_4_bits(original: Callable[..., Any], *args: object, **kwargs: object) -> object:
    """Note that 4-bit weights were asked for. Unsloth loads 16 bits if it doubts bitsandbytes."""
    loaded = original(*args, **kwargs)
    if kwargs.get("load_in_4bit") and not kwargs.get("full_finetuning"):
        quantized.asked_for.add(loaded[0])
    return loaded


def _trust_the_embeddings(module: ModuleType) -> None:
    """Skip the search for untrained tokens: rows that are zero or equal, as invented ones are."""
    patching.wrap(module, "fix_untrained_tokens", optional=True)(lambda *_, **__: None)


def _export(original: Callable[..., object], *args: object, **kwargs: object) -> object:
    """Allocate what merging would, and save all but the weights, which a dry run can load."""
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    method = str(given.get("save_method", ""))
    if method == "lora" or "4bit" in method:  # These use only the weights that are loaded.
        return original(*args, **kwargs)
    machine.note("assumption", "unsloth_export")
    model = given["self"]
    with torch.no_grad():
        for module in model.modules():
            for adapter in getattr(module, "lora_A", None) or ():
                down, up = module.lora_A[adapter].weight, module.lora_B[adapter].weight
                _merge(down.flatten(1), up.flatten(1))
    if folder := given.get("save_directory"):
        _save_without_weights(model, given.get("tokenizer"), folder)
    return None


def _merge(down: torch.Tensor, up: torch.Tensor) -> None:
    """Merge one layer as unsloth_zoo/saving_utils.py does: on the GPU, in float32."""
    merged = torch.empty(up.shape[0], down.shape[1], dtype=torch.float32, device=down.device)
    merged.addmm_(up.float(), down.float()).half()


def _save_without_weights(model: Any, tokenizer: Any, folder: str | os.PathLike[str]) -> None:
    config = copy.deepcopy(model.config)
    for name in ("quantization_config", "_pre_quantization_dtype"):
        vars(config).pop(name, None)
    config.save_pretrained(folder)
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
