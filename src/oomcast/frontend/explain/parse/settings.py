"""Reads a job's settings from a log, as flags, YAML, JSON, keyword arguments or variables."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

from oomcast.common.catalog.frameworks import PACKAGED_FRAMEWORKS
from oomcast.common.catalog.settings import SETTINGS, SettingSpec
from oomcast.frontend.explain.parse.lines import Line

# What else a log may say of a job, besides the settings of the catalog: for each thing, its keys in
# the frameworks and in common scripts, the most exact first.
_OTHER_KEYS = {
    "input_length": "max_input_length max_source_length",
    "output_length": "max_output_length max_target_length",
    "model": """model_name_or_path model_id_or_path base_model pretrained_model_name_or_path
        _name_or_path model_name model_path model_id pretrain model model_type""",
    "method": "finetuning_type tuner_type train_type sft_type peft_type adapter",
    "adapters": "lora_rank lora_r lora_enable use_lora use_peft lora_alpha pre_seq_len",
    "bits": "quantization_bit quant_bits bits",
    "4bit": "load_in_4bit q_lora",
    "8bit": "load_in_8bit",
    "bf16": "bf16 pure_bf16",
    "fp16": "fp16",
    "no_checkpointing": "disable_gradient_checkpointing",
    "deepspeed": "deepspeed",
    "fsdp": "fsdp fsdp_config enable_fsdp",
    "device_map": "device_map",
    "objective": "rlhf_type stage rl",
    "eval_steps": "eval_steps",
    "save_steps": "save_steps",
    "processes": "nproc_per_node num_gpus num_processes world_size",
    "visible": "cuda_visible_devices hip_visible_devices ascend_rt_visible_devices",
    "parameters": "all_params",
    "trainable": "trainable_params",
    "vocabulary": "vocab_size padded_vocab_size",
    "hidden": "hidden_size",
    "heads": "num_attention_heads",
    "intermediate": "intermediate_size ffn_hidden_size",
    "usual": "learning_rate output_dir num_train_epochs logging_steps",
}


def _log_keys(setting: SettingSpec) -> list[str]:
    """Return the keys that a setting may have in a log, the most exact first."""
    own = [key for key in setting.value_keys(recipe=False) if key not in setting.log_keys]
    return list(dict.fromkeys([*own, *setting.log_keys]))


KEYS = {name: _log_keys(setting) for name, setting in SETTINGS.items()}
KEYS |= {name: keys.split() for name, keys in _OTHER_KEYS.items()}
KEYS["model"] += [
    key for each in PACKAGED_FRAMEWORKS for key in each.model_keys if key not in KEYS["model"]
]
_WANTED = set[str]().union(
    *KEYS.values(),
    *((*framework.typical_keys, *framework.unique_keys) for framework in PACKAGED_FRAMEWORKS),
)
# The values of these keys are paths or names, which may contain a dot.
_PATHS = {*KEYS["model"], *KEYS["fsdp"], "deepspeed", "output_dir"}
# What Trainer and PEFT print in place of a key.
_PHRASES = {
    "Instantaneous batch size per device": "per_device_train_batch_size",
    "Gradient Accumulation steps": "gradient_accumulation_steps",
    "Number of trainable parameters": "trainable_params",
    "trainable params": "trainable_params",
    "all params": "all_params",
}
_VALUE = r"""((?:[^\s'",(){}\[\]\\\x80-\uffff]|,(?=\w)(?!\w+=)|\\(?=\w)){1,300})"""
_FLAG = re.compile(rf"""--([A-Za-z][\w-]{{1,50}})(?:(?:=| +|['"], *)['"]?(?!-){_VALUE})?""", re.A)
_PAIR = re.compile(
    r"""(?<![\w./-])([A-Za-z_]\w{1,50})['"]?\]? ?(?:[:=]|\.{3,80}) *"""
    rf"""(?:['"]?{_VALUE}(\(?)|$|\{{)""",
    re.ASCII,
)
_ATTRIBUTE = re.compile(r"(?!torch\.)[A-Za-z_]\w*\.[a-z_]")


@dataclass
class Setting:
    """One key and its value, as a line of the log gives them."""

    key: str
    value: str
    line: Line
    flag: bool  # it was written as `--key`


def read_settings(lines: Sequence[Line]) -> list[Setting]:
    """Return every setting in these lines that `explain` has a use for, in order."""
    found = []
    for line in lines:
        words = line.text.partition("If reserved")[0]  # the rest is PyTorch's hint, not a setting
        hint = "try setting" in words or "expandable_segments:True to avoid" in words
        if hint or words.startswith("#"):
            continue
        for phrase, key in _PHRASES.items():
            words = words.replace(phrase, key)
        pairs = [(key, value, True) for key, value in _FLAG.findall(words)]
        pairs += [(key, value, False) for key, value, call in _PAIR.findall(words) if not call]
        for key, value, flag in pairs:
            name = key.lower().replace("-", "_")
            if name in _WANTED and not _is_code(name, value):
                found.append(Setting(name, value.rstrip(";`") or "true", line, flag))
    return found


def _is_code(key: str, value: str) -> bool:
    """Say whether a value is only code, as `dtype=param.dtype` or `$MODEL` is."""
    if value == key or value.startswith(("self.", "args.", "training_args.", "$", "...")):
        return True
    return key not in _PATHS and _ATTRIBUTE.match(value) is not None
