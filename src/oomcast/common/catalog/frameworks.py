"""The settings that can be changed, and what each framework calls them."""

from __future__ import annotations

import json
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

# Each setting's type, or the values that it may take.
SETTINGS: dict[str, type | tuple[Any, ...]] = {
    "batch_size": int,
    "accumulation": int,
    "max_length": int,
    "checkpointing": bool,
    "fused_loss": bool,
    "attention": ("eager", "sdpa", "flash_attention_2"),
    "precision": ("bf16", "fp16"),  # of autocast
    "dtype": ("bfloat16", "float16", "float32"),  # of the weights
    "optimizer": str,  # a name that Trainer's `optim` takes
    "quantization": ("4bit", "8bit"),
    "lora": int,  # the rank
    "eval_batch_size": int,
    "eval_accumulation": int,
    "eval_loss_only": bool,
    "zero": (1, 2, 3),  # DeepSpeed's stage
    "offload": ("optimizer", "all"),
    "allocator": str,  # as PYTORCH_CUDA_ALLOC_CONF spells it
    "release": str,  # a container, such as `MyTrainer.history`, whose tensors move to the CPU
}
VALUE = object()  # stands for the setting's own value
Keys = dict[str, Any]
# A row is found by setting and value, or else by setting alone.
Table = dict[str | tuple[str, Any], Keys]


@dataclass(frozen=True)
class Framework:
    name: str
    title: str
    keys: Table
    style: str = "flags"  # how its users write settings: "flags", "switches" or "yaml"
    programs: tuple[str, ...] = ()  # its command, then the other names that it starts by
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
_RECIPE: Table = {
    "batch_size": {"batch": VALUE},
    "max_length": {"length": VALUE},
    "fused_loss": {"liger": VALUE},
    "quantization": {"quantize": VALUE},
    **{
        setting: {setting: VALUE}
        for setting in ("accumulation", "checkpointing", "attention", "precision", "dtype")
    },
    **{setting: {setting: VALUE} for setting in ("optimizer", "lora", "offload")},
    **{("zero", stage): {"parallel": f"zero{stage}"} for stage in (1, 2, 3)},
}
# For a loop that makes its own optimizer.
OPTIMIZER_CLASSES = {
    "adamw_bnb_8bit": "bitsandbytes.optim.AdamW8bit",
    "adafactor": "torch.optim.Adafactor",
}
OLDER_KEYS = (("tuner_type", "train_type"), ("tuner_type", "sft_type"), ("dtype", "torch_dtype"))


def _marks(words: str) -> frozenset[str]:
    return frozenset(words.split())


FRAMEWORKS = {
    framework.name: framework
    for framework in (
        Framework("plain", "PyTorch", {}),
        Framework("trainer", "Trainer", _TRAINER),
        Framework("recipe", "oomcast plan --model", _RECIPE, "switches"),
        Framework(
            "llama-factory", "LLaMA-Factory", _LLAMA_FACTORY, "yaml",
            ("llamafactory-cli", "lmf", "llamafactory"), "pip install llamafactory",
            _marks("stage finetuning_type cutoff_len lora_target plot_loss model_class flash_attn"),
        ),
        Framework(
            "axolotl", "axolotl", _AXOLOTL, "yaml", ("axolotl",), "pip install axolotl",
            _marks("base_model micro_batch_size sequence_len val_set_size sample_packing"),
        ),
        Framework(
            "ms-swift", "ms-swift", _SWIFT, "flags", ("swift",), "pip install ms-swift",
            _marks("model tuner_type train_type sft_type rlhf_type attn_impl split_dataset_ratio"),
        ),
        Framework(
            "trl", "TRL", _TRL, "flags", ("trl",), "pip install trl",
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


def as_flags(keys: Mapping[str, Any], style: str = "flags") -> list[str]:
    words = []
    for key, value in keys.items():
        if style == "switches" and isinstance(value, bool):
            words.append(f"--{key}" if value else f"--no-{key}")
        else:
            words += [f"--{key}", _word(value)]
    return words


def written(keys: Mapping[str, Any], style: str) -> list[str]:
    """Lines to paste: `flags`, `yaml`, or `python` for keyword arguments."""
    if style == "yaml":
        return [f"{key}: {_word(value)}" for key, value in keys.items()]
    if style == "python":
        return [", ".join(f"{key}={value!r}" for key, value in keys.items())]
    return [shlex.join(as_flags(keys, style))]


def _word(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def zero_section(stage: int | None, offload: str | None) -> dict[str, Any]:
    """These two settings as keys of a DeepSpeed config's `zero_optimization`."""
    section: dict[str, Any] = {"stage": stage} if stage else {}
    if stage == 3:
        section["stage3_gather_16bit_weights_on_model_save"] = True
    if offload:
        section["offload_optimizer"] = {"device": "cpu"}
    if offload == "all":
        section["offload_param"] = {"device": "cpu"}
    return section


def deepspeed_config(stage: int | None, offload: str | None) -> dict[str, Any]:
    """A whole config, which leaves all else to Trainer."""
    return {
        "zero_optimization": zero_section(stage or (3 if offload == "all" else 2), offload),
        "bf16": {"enabled": "auto"},
        "fp16": {"enabled": "auto"},
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": "auto",
        "gradient_clipping": "auto",
    }


# The oldest releases on which a job can be forecast.
OLDEST = {"torch": (2, 2), "transformers": (4, 40)}
