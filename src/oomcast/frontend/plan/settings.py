"""Reads `--set KEY=VALUE`, and checks afterwards that each change really took effect."""

from __future__ import annotations

import difflib
import re
from collections.abc import Callable, Iterable
from typing import Any

import yaml

from oomcast.common.allocator import Settings
from oomcast.common.capture.advice import Applied
from oomcast.common.capture.memory import Step
from oomcast.common.catalog.frameworks import FRAMEWORKS, SETTINGS, VALUE
from oomcast.common.errors import InputError
from oomcast.common.messages.text import Text, text
from oomcast.frontend.plan.job import Changes, Job
from oomcast.frontend.plan.verdict import Result

# Any framework's key for a setting stands for that setting.
ALIASES = {
    key: setting
    for framework in FRAMEWORKS.values()
    for setting, keys in framework.keys.items()
    for key, value in keys.items()
    if value is VALUE and isinstance(setting, str)
} | {"pytorch_cuda_alloc_conf": "allocator", "max_seq_length": "max_length"}
_SPELLINGS: dict[str, dict[Any, Any]] = {
    "dtype": {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"},
    "precision": {"bfloat16": "bf16", "float16": "fp16"},
    "attention": {"flash": "flash_attention_2", "fa2": "flash_attention_2"},
    "quantization": {4: "4bit", 8: "8bit", "nf4": "4bit", "int8": "8bit"},
}
LARGEST = 2**24
PADDING = 128  # a collator may round a cut row up to a multiple of this much


def parse_changes(pairs: Iterable[str]) -> Changes:
    """A key that is none of ours goes to TrainingArguments, or into the framework's file."""
    changes = {}
    for pair in pairs:
        match = re.fullmatch(r"(?:--)?([A-Za-z_][\w-]*)\s*=\s*(.+)", pair.strip())
        if match is None:
            raise InputError(text("question.set_form", pair=pair))
        key = match[1].replace("-", "_")
        key = key.lower() if key.lower() in SETTINGS else ALIASES.get(key.lower(), key)
        changes[key] = checked(key, _value(match[2]))
    return changes


def _value(word: str) -> Any:
    if re.fullmatch(r"[\d.]+e[-+]?\d+", word):  # YAML takes 1e-4 for a string
        return float(word)
    try:
        value = yaml.safe_load(word)
    except (yaml.YAMLError, ValueError):
        return word
    plain = isinstance(value, (bool, int, float, list, dict)) and word.lower() != "no"
    return value if plain or value is None else word  # "no" is one of Trainer's strategies


def checked(key: str, value: Any) -> Any:
    kind = SETTINGS.get(key)
    if isinstance(value, (str, int)):
        value = _SPELLINGS.get(key, {}).get(value, value)
    if isinstance(kind, tuple) and value not in kind:
        raise InputError(text("question.set_choice", key=key, value=str(value), known=list(kind)))
    if kind is int and not (type(value) is int and 1 <= value <= LARGEST):
        raise InputError(text("question.set_number", key=key, value=str(value), most=LARGEST))
    if kind is bool:
        value = False if value == "no" else value
        if value not in (True, False):
            known = ["true", "false"]
            raise InputError(text("question.set_choice", key=key, value=str(value), known=known))
        return bool(value)
    if key == "allocator":
        Settings.parse(str(value))
    return str(value) if kind is str else value


def lengths(result: Result) -> list[int]:
    return [step.batch.length for step in result.capture.all(Step) if step.batch]


# What was seen to run, which is better evidence than that the setting was passed.
_SEEN: dict[str, Callable[[Result, Any], bool]] = {
    "batch_size": lambda result, value: result.setup.batch_size in (value, None),
    "max_length": lambda result, value: max(lengths(result), default=0) < value + PADDING,
    "accumulation": lambda result, value: result.setup.accumulation == value,
    "checkpointing": lambda result, value: result.setup.checkpointing == value,
    "fused_loss": lambda result, value: result.setup.fused_loss == value,
    "attention": lambda result, value: result.setup.attention == value,
    "dtype": lambda result, value: result.setup.dtype == value or bool(result.setup.quantization),
    "quantization": lambda result, value: result.setup.quantization == value,
    "lora": lambda result, value: result.setup.lora_rank == value,
    "zero": lambda result, value: result.setup.parallelism == f"zero{value}",
    "offload": lambda result, value: "optimizer" in result.setup.offload,
    "allocator": lambda result, value: value in result.setup.allocator,
    "gpus": lambda result, value: value in (result.setup.world_size, len(result.usages)),
    "ddp": lambda result, value: result.setup.world_size == value,
}


def without_effect(job: Job, result: Result) -> list[str]:
    """The changes that did not reach the job, or that it undid."""
    applied = {record.key for record in result.capture.all(Applied)}
    missed = job.split(job.changes)[1].keys() - applied
    return [
        key
        for key, value in job.changes.items()
        if key in missed or (key in _SEEN and not _SEEN[key](result, value))
    ]


def no_effect(key: str, value: Any) -> Text:
    if key in SETTINGS:
        return text("question.set_no_effect", key=key, value=str(value))
    nearest = difflib.get_close_matches(key, [*SETTINGS, *ALIASES], n=3) or list(SETTINGS)
    return text("question.set_unknown", key=key, nearest=nearest)
