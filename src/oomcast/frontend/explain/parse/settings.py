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
        _name_or_path model_name model_path model_id pretrain actor_rollout_ref.model.path
        actor.model_name_or_path model.model_name_or_path model model_type""",
    "method": "finetuning_type tuner_type train_type sft_type peft_type adapter fine_tune_type",
    "adapters": """lora_rank lora_r lora_enable use_lora use_peft lora_alpha pre_seq_len
        network_module actor_rollout_ref.model.lora_rank ds.lora.rank""",
    "full": "full_finetuning",
    "bits": "quantization_bit quant_bits bits",
    "4bit": "load_in_4bit q_lora ds.load_in_4bit",
    "8bit": "load_in_8bit",
    "bf16": "bf16 pure_bf16 full_bf16",
    "fp16": "fp16",
    "no_checkpointing": "disable_gradient_checkpointing",
    "deepspeed": "deepspeed",
    "fsdp": "fsdp fsdp_config enable_fsdp",
    "model_parallel": """tensor_model_parallel_size pipeline_model_parallel_size
        expert_model_parallel_size""",
    "offloaded_weights": "offload_param offload_param_device fsdp_offload_params",
    "device_map": "device_map",
    "export": "export_dir",
    "engine": "use_vllm fast_inference vllm_num_engines vllm.num_engines",
    "engine_mode": "vllm_mode",
    "engine_apart": "vllm_device",
    "engine_colocated": "colocate_all_models train.colocate_all",
    "engine_sleeps": """vllm_enable_sleep_mode sleep_level vllm_enable_sleep vllm.enable_sleep
        unsloth_vllm_standby actor_rollout_ref.rollout.free_cache_engine free_cache_engine""",
    "engine_gpus": """vllm_tensor_parallel_size vllm.tensor_parallel_size
        actor_rollout_ref.rollout.tensor_model_parallel_size tensor_parallel_size""",
    "trainer_sleeps": """offload_model deepspeed_enable_sleep ds.enable_sleep
        actor_rollout_ref.actor.fsdp_config.param_offload
        actor_rollout_ref.actor.megatron.param_offload""",
    "dynamic_batch": "actor_rollout_ref.actor.use_dynamic_bsz use_dynamic_bsz",
    "batch_tokens": "actor_rollout_ref.actor.ppo_max_token_len_per_gpu ppo_max_token_len_per_gpu",
    "recompute": """recompute_granularity
        actor_rollout_ref.actor.megatron.override_transformer_config.recompute_granularity""",
    "8bit_adam": "use_8bit_adam",
    "swapped_blocks": "blocks_to_swap",
    "fp8": "fp8_base",
    "latents": "cache_latents cache_latents_to_disk",
    "resolution": "resolution",
    "workers": "dataloader_num_workers max_data_loader_n_workers data.dataloader_num_workers",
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
    # Keys that only fixes name. They are read so that no fix sets what is set already.
    "remedial": """export_device lora_on_cpu maximum_memory_usage dataloader_pin_memory
        actor_rollout_ref.actor.entropy_from_logits_with_chunking cross_entropy_loss_fusion
        unsloth_vllm_standby_util_override""",
    "usual": "learning_rate output_dir num_train_epochs logging_steps",
}
# The catalog's settings in verl and OpenRLHF, whose keys `--set` does not take.
_DOTTED_KEYS = {
    "batch_size": """actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu
        ppo_micro_batch_size_per_gpu train.micro_batch_size""",
    "max_length": "data.max_len",
    "checkpointing": """actor_rollout_ref.model.enable_gradient_checkpointing
        actor.gradient_checkpointing_enable model.gradient_checkpointing_enable""",
    "fused_loss": "actor_rollout_ref.model.use_fused_kernels ds.use_liger_kernel",
    "zero": "ds.zero_stage",
    "offload": """actor_rollout_ref.actor.fsdp_config.optimizer_offload
        actor_rollout_ref.actor.megatron.optimizer_offload ds.adam_offload""",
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
for _name, _keys in _DOTTED_KEYS.items():
    KEYS[_name] += _keys.split()
# `train_batch_size` is a micro-batch only to these. To others it is the rows of a whole step.
MICRO_BATCH_KEYS = {"diffusion": ["train_batch_size"]}
_WANTED = set[str]().union(
    *KEYS.values(),
    *MICRO_BATCH_KEYS.values(),
    *((*framework.typical_keys, *framework.unique_keys) for framework in PACKAGED_FRAMEWORKS),
)
# The values of these keys are paths or names, which may contain a dot.
_PATHS = {*KEYS["model"], *KEYS["fsdp"], "deepspeed", "output_dir", "export_dir", "network_module"}
# What Trainer, PEFT, Unsloth and vLLM print in place of a key.
_PHRASES = {
    "Instantaneous batch size per device": "per_device_train_batch_size",
    "Batch size per device": "per_device_train_batch_size",
    "Gradient accumulation steps": "gradient_accumulation_steps",
    "Gradient Accumulation steps": "gradient_accumulation_steps",
    "Number of trainable parameters": "trainable_params",
    "trainable params": "trainable_params",
    "all params": "all_params",
    "desired GPU memory utilization (": "gpu_memory_utilization=",
}
_VALUE = r"""((?:[^\s'",(){}\[\]\\\x80-\uffff]|,(?=\w)(?!\w+=)|\\(?=\w)){1,300})"""
_FLAG = re.compile(
    rf"""--([A-Za-z][\w.-]{{0,49}}\w)(?:(?:=| +|['"], *)['"]?(?!-){_VALUE})?""", re.A
)
_PAIR = re.compile(
    r"""(?<![\w./-])([A-Za-z_](?:\w|\.(?=\w)){1,90})['"]?\]? ?(?:[:=]|\.{3,80}) *"""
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
            if name in _WANTED and not (_is_code(name, value) or _is_prose(name, value, words)):
                found.append(Setting(name, value.rstrip(";`") or "true", line, flag))
    return found


def _is_prose(key: str, value: str, line: str) -> bool:
    """Say whether a model's name is only the first word of a sentence, as in "model: the ..."."""
    return key in KEYS["model"] and value.isalpha() and f": {value} " in line


def _is_code(key: str, value: str) -> bool:
    """Say whether a value is only code, as `dtype=param.dtype` or `$MODEL` is."""
    if value == key or value.startswith(("self.", "args.", "training_args.", "$", "...")):
        return True
    return key not in _PATHS and _ATTRIBUTE.match(value) is not None
