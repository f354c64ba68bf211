"""What each framework calls each setting.

The settings, and their values:
  batch_size, accumulation, eval_batch_size, eval_accumulation, max_length: a number
  checkpointing, fused_loss, eval_loss_only: True or False
  attention: eager, sdpa, flash_attention_2      precision: bf16, fp16 (autocast)
  dtype: bfloat16, float16, float32 (weights)    optimizer: a name of Trainer's `optim`
  quantization: 4bit, 8bit                       lora: the rank
  deepspeed: the path of a DeepSpeed config
"""

from __future__ import annotations

import json
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

VALUE = object()  # stands for the setting's own value
Keys = dict[str, Any]
# A row is found by setting and value, or else by setting alone.
Table = dict[str | tuple[str, Any], Keys]


@dataclass(frozen=True)
class Framework:
    name: str
    title: str
    keys: Table
    style: str = "flags"  # how its users write settings: "flags" or "yaml"
    program: str = ""
    install: str = ""
    marks: frozenset[str] = frozenset()  # keys that give away one of its files


_TRAINER: Table = {  # transformers/training_args.py
    "batch_size": {"per_device_train_batch_size": VALUE},
    "accumulation": {"gradient_accumulation_steps": VALUE},
    "eval_batch_size": {"per_device_eval_batch_size": VALUE},
    "eval_accumulation": {"eval_accumulation_steps": VALUE},
    "eval_loss_only": {"prediction_loss_only": VALUE},
    "checkpointing": {"gradient_checkpointing": VALUE},
    "fused_loss": {"use_liger_kernel": VALUE},
    "optimizer": {"optim": VALUE},
    ("precision", "bf16"): {"bf16": True, "fp16": False},
    ("precision", "fp16"): {"fp16": True, "bf16": False},
    "deepspeed": {"deepspeed": VALUE},
}
_BITS: Table = {
    ("quantization", "4bit"): {"load_in_4bit": True, "load_in_8bit": False},
    ("quantization", "8bit"): {"load_in_8bit": True, "load_in_4bit": False},
}
_TRL: Table = {  # trl/trainer/{sft,model}_config.py
    **_TRAINER,
    **_BITS,
    "attention": {"attn_implementation": VALUE},
    "dtype": {"dtype": VALUE},
    "lora": {"use_peft": True, "lora_r": VALUE},
    "max_length": {"max_length": VALUE},
}
_LLAMA_FACTORY: Table = {  # llamafactory/hparams/
    **_TRAINER,
    ("checkpointing", True): {"disable_gradient_checkpointing": False},
    ("checkpointing", False): {"disable_gradient_checkpointing": True},
    "fused_loss": {"enable_liger_kernel": VALUE},
    ("attention", "eager"): {"flash_attn": "disabled"},
    ("attention", "sdpa"): {"flash_attn": "sdpa"},
    ("attention", "flash_attention_2"): {"flash_attn": "fa2"},
    ("dtype", "bfloat16"): {"pure_bf16": True},
    ("quantization", "4bit"): {"quantization_bit": 4},
    ("quantization", "8bit"): {"quantization_bit": 8},
    "lora": {"finetuning_type": "lora", "lora_rank": VALUE},
    "max_length": {"cutoff_len": VALUE},
}
_SWIFT: Table = {  # swift/arguments/, 4.x; 3.x says `train_type` for `tuner_type`
    **_TRAINER,
    "attention": {"attn_impl": VALUE},
    ("attention", "flash_attention_2"): {"attn_impl": "flash_attn"},
    "dtype": {"torch_dtype": VALUE},
    ("quantization", "4bit"): {"quant_method": "bnb", "quant_bits": 4},
    ("quantization", "8bit"): {"quant_method": "bnb", "quant_bits": 8},
    "lora": {"tuner_type": "lora", "lora_rank": VALUE},
    "max_length": {"max_length": VALUE},
}
_AXOLOTL: Table = {  # axolotl/utils/schemas/
    **{setting: keys for setting, keys in _TRAINER.items() if setting != "eval_loss_only"},
    "batch_size": {"micro_batch_size": VALUE},
    "eval_batch_size": {"eval_batch_size": VALUE},
    "optimizer": {"optimizer": VALUE},
    "fused_loss": {"chunked_cross_entropy": VALUE},
    "attention": {"attn_implementation": VALUE},
    ("quantization", "4bit"): {"adapter": "qlora", "load_in_4bit": True, "load_in_8bit": False},
    ("quantization", "8bit"): {"adapter": "lora", "load_in_8bit": True, "load_in_4bit": False},
    "lora": {"adapter": "lora", "lora_r": VALUE, "lora_alpha": 32, "lora_target_linear": True},
    "max_length": {"sequence_len": VALUE},
}


def _marks(words: str) -> frozenset[str]:
    return frozenset(words.split())


FRAMEWORKS = {
    framework.name: framework
    for framework in (
        Framework("plain", "PyTorch", {}),
        Framework("trainer", "Trainer", _TRAINER),
        Framework(
            "llama-factory", "LLaMA-Factory", _LLAMA_FACTORY, "yaml", "llamafactory-cli",
            "pip install llamafactory",
            _marks("stage finetuning_type cutoff_len lora_target dataset_dir plot_loss"),
        ),
        Framework(
            "axolotl", "axolotl", _AXOLOTL, "yaml", "axolotl", "pip install axolotl",
            _marks("base_model micro_batch_size sequence_len val_set_size sample_packing"),
        ),
        Framework(
            "ms-swift", "ms-swift", _SWIFT, "flags", "swift", "pip install ms-swift",
            _marks("model tuner_type train_type sft_type rlhf_type attn_impl split_dataset_ratio"),
        ),
        Framework(
            "trl", "TRL", _TRL, "flags", "trl", "pip install trl",
            _marks("dataset_name dataset_mixture dataset_mixer use_peft dataset_text_field"),
        ),
    )
}  # fmt: skip


def own_keys(framework: str, setting: str, value: Any) -> Keys | None:
    """The keys that make this framework use this value, or None where it has no such key."""
    table = FRAMEWORKS.get(framework, FRAMEWORKS["plain"]).keys
    keys = table.get((setting, value), table.get(setting))
    if keys is None:
        return None
    return {key: value if fixed is VALUE else fixed for key, fixed in keys.items()}


def as_flags(keys: Mapping[str, Any]) -> list[str]:
    return [word for key, value in keys.items() for word in (f"--{key}", _word(value))]


def written(keys: Mapping[str, Any], style: str) -> list[str]:
    """Lines to paste: `flags`, `yaml`, or `python` for keyword arguments."""
    if style == "yaml":
        return [f"{key}: {_word(value)}" for key, value in keys.items()]
    if style == "python":
        return [", ".join(f"{key}={value!r}" for key, value in keys.items())]
    return [shlex.join(as_flags(keys))]


def _word(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)
