"""How transformers loads a model, and the adapter that PEFT adds."""

from __future__ import annotations

import os
from typing import Any

from oomcast.agent import patching
from oomcast.agent.overrides.requested import RequestedChanges


def install(requested: RequestedChanges) -> None:
    depth = 0

    @patching.when_imported("transformers.modeling_utils")
    def _(module: Any) -> None:
        # Weights must never exist in the old dtype, or the peak at loading would be wrong.
        @patching.wrap(module.PreTrainedModel, "from_pretrained")
        def _(original: Any, *args: Any, **kwargs: Any) -> Any:
            nonlocal depth
            if depth:  # a part of a model that is being loaded
                return original(*args, **kwargs)
            depth += 1
            try:
                model = original(*args, **_loading_options(kwargs, requested))
            finally:
                depth -= 1
            _loaded(model, requested)
            return model

    @patching.when_imported("peft.tuners.lora.config")
    def _(module: Any) -> None:
        @patching.wrap(module.LoraConfig, "__post_init__")
        def _(original: Any, config: Any) -> Any:
            if "lora" in requested:
                config.r = requested.take("lora")
            return original(config)


def _loading_options(given: dict[str, Any], requested: RequestedChanges) -> dict[str, Any]:
    import torch
    import transformers

    options = dict(given)
    if "attention" in requested:
        options["attn_implementation"] = requested.take("attention")
    if "dtype" in requested:
        old = transformers.__version__.startswith("4.") and "dtype" not in options
        options.pop("torch_dtype", None)
        options["torch_dtype" if old else "dtype"] = getattr(torch, requested.take("dtype"))
    if "quantization" in requested:
        half = torch.bfloat16 if torch.cuda.get_device_capability() >= (8, 0) else torch.float16
        options["quantization_config"] = quantization_config(requested.take("quantization"), half)
        options.setdefault("device_map", {"": int(os.environ.get("LOCAL_RANK", 0))})
    return options


def _loaded(model: Any, requested: RequestedChanges) -> None:
    if requested.pending("lora") and requested.model is None:
        requested.model = model
    # A plain loop has no arguments that would switch it on.
    if requested.changes.get("checkpointing") and getattr(
        model, "supports_gradient_checkpointing", 0
    ):
        requested.take("checkpointing")
        model.gradient_checkpointing_enable({"use_reentrant": False})


def quantization_config(kind: str, compute_dtype: Any) -> Any:
    import transformers

    if kind == "8bit":
        return transformers.BitsAndBytesConfig(load_in_8bit=True)
    return transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=compute_dtype,
    )


def with_lora(model: Any, rank: int) -> Any:
    import peft

    return peft.get_peft_model(model, peft.LoraConfig(r=rank, target_modules="all-linear"))
