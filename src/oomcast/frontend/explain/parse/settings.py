"""Settings in any spelling: flags, YAML, JSON, keyword arguments and environment variables."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

from oomcast.common.catalog.frameworks import FRAMEWORKS
from oomcast.frontend.explain.parse.lines import Line

# Each setting's keys in the frameworks and in common scripts, the most exact first.
_SPELLINGS = {
    "batch_size": """per_device_train_batch_size micro_batch_size train_micro_batch_size_per_gpu
        micro_train_batch_size per_gpu_train_batch_size batch_size_training batch_size""",
    "eval_batch_size": "per_device_eval_batch_size eval_batch_size",
    "accumulation": "gradient_accumulation_steps",
    "max_length": """cutoff_len sequence_len model_max_length max_seq_length max_seq_len max_length
        max_len block_size seq_length""",
    "input_length": "max_input_length max_source_length",
    "output_length": "max_output_length max_target_length",
    "model": """model_name_or_path model_id_or_path base_model pretrained_model_name_or_path
        _name_or_path model_name model_path model_id pretrain model model_type""",
    "method": "finetuning_type tuner_type train_type sft_type peft_type adapter",
    "rank": "lora_rank lora_r",
    "lora": "lora_rank lora_r lora_enable use_lora use_peft lora_alpha pre_seq_len",
    "bits": "quantization_bit quant_bits bits",
    "4bit": "load_in_4bit q_lora",
    "8bit": "load_in_8bit",
    "bf16": "bf16 pure_bf16",
    "fp16": "fp16",
    "dtype": "torch_dtype dtype mixed_precision precision",
    "checkpointing": "gradient_checkpointing use_gradient_checkpointing",
    "no_checkpointing": "disable_gradient_checkpointing",
    "fused_loss": "use_liger_kernel enable_liger_kernel use_liger",
    "attention": "attn_implementation attn_impl flash_attn",
    "optimizer": "optim optimizer",
    "deepspeed": "deepspeed",
    "zero_stage": "zero_stage",
    "offload": "offload_optimizer offload_optimizer_device offload adam_offload",
    "fsdp": "fsdp fsdp_config enable_fsdp",
    "device_map": "device_map",
    "objective": "rlhf_type stage rl",
    "eval_steps": "eval_steps",
    "save_steps": "save_steps",
    "processes": "nproc_per_node num_gpus num_processes world_size",
    "visible": "cuda_visible_devices hip_visible_devices ascend_rt_visible_devices",
    "allocator": """pytorch_cuda_alloc_conf pytorch_hip_alloc_conf pytorch_alloc_conf
        pytorch_npu_alloc_conf""",
    "parameters": "all_params",
    "trainable": "trainable_params",
    "vocabulary": "vocab_size padded_vocab_size",
    "hidden": "hidden_size",
    "heads": "num_attention_heads",
    "intermediate": "intermediate_size ffn_hidden_size",
    "usual": "learning_rate output_dir num_train_epochs logging_steps",
}
KEYS = {name: keys.split() for name, keys in _SPELLINGS.items()}
_WANTED = set[str]().union(*KEYS.values(), *(framework.marks for framework in FRAMEWORKS.values()))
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
    key: str
    value: str
    line: Line
    flag: bool


def read_settings(lines: Sequence[Line]) -> list[Setting]:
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
    """`dtype=param.dtype` in a traceback, or `$MODEL` in a script, says nothing."""
    if value == key or value.startswith(("self.", "args.", "training_args.", "$", "...")):
        return True
    return key not in _PATHS and _ATTRIBUTE.match(value) is not None
