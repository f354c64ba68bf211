"""Applies changes to the arguments of Unsloth's `from_pretrained` and `get_peft_model`.

Unsloth loads the model and adds the adapter in ways of its own, so the patches in `models` would
not give what the user gets by pasting a fix.
"""

from __future__ import annotations

import inspect
import os
import sys
from collections.abc import Callable
from types import ModuleType

import torch

from oomcast.agent import patching
from oomcast.agent.overrides.requested import RequestedChanges
from oomcast.common.catalog.frameworks import UNSLOTH_LOADERS


def install(requested: RequestedChanges) -> None:
    if "engine_sleep" in requested:  # Unsloth reads it as it is imported.
        os.environ["UNSLOTH_VLLM_STANDBY"] = str(int(requested.changes["engine_sleep"]))

    @patching.when_imported("unsloth.models.loader")
    def _(module: ModuleType) -> None:
        requested.has_unsloth = True
        for loader in filter(None, map(vars(module).get, UNSLOTH_LOADERS)):

            @patching.wrap(loader, "from_pretrained")
            def _(original: Callable[..., object], *args: object, **kwargs: object) -> object:
                return _call(original, args, kwargs, _loading_options(requested))

            @patching.wrap(loader, "get_peft_model")
            def _(original: Callable[..., object], *args: object, **kwargs: object) -> object:
                return _call(original, args, kwargs, _adapter_options(requested))


def _call(
    function: Callable[..., object],
    args: tuple[object, ...],
    kwargs: dict[str, object],
    changed: dict[str, object],
) -> object:
    """Call a function with some arguments changed, whether they came by position or by name."""
    names = list(inspect.signature(function).parameters)
    positional = [*args]
    for index, name in enumerate(names[: len(args)]):
        positional[index] = changed.pop(name, args[index])
    return function(*positional, **{**kwargs, **changed})


def _loading_options(requested: RequestedChanges) -> dict[str, object]:
    options: dict[str, object] = {}
    if "max_length" in requested:
        options["max_seq_length"] = requested.take("max_length")
    if "dtype" in requested:
        options["dtype"] = getattr(torch, requested.take("dtype"))
    if "quantization" in requested:
        bits = requested.take("quantization")
        options |= {"load_in_4bit": bits == "4bit", "load_in_8bit": bits == "8bit"}
    if "engine_share" in requested:
        options["gpu_memory_utilization"] = requested.take("engine_share")
    if "engine_sleep" in requested:
        options["unsloth_vllm_standby"] = requested.take("engine_sleep")
    if "lora" in requested:
        options["full_finetuning"] = False
    return options


def _adapter_options(requested: RequestedChanges) -> dict[str, object]:
    options: dict[str, object] = {}
    if "lora" in requested:
        options["r"] = requested.take("lora")
    if "checkpointing" in requested:
        options["use_gradient_checkpointing"] = requested.take("checkpointing") and "unsloth"
    return options


def with_lora(model: torch.nn.Module, rank: int) -> torch.nn.Module:
    """Add LoRA adapters in Unsloth's way, to a model that the script tuned in full."""
    loader = sys.modules["unsloth"].FastLanguageModel
    adapted: torch.nn.Module = loader.get_peft_model(model, r=rank)
    return adapted
