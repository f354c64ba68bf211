"""A change, written the way that this job takes its settings."""

from __future__ import annotations

import json
import shlex
from typing import Any

from oomcast.common.capture.memory import Leak
from oomcast.common.catalog import frameworks
from oomcast.common.catalog.frameworks import FRAMEWORKS, SETTINGS, as_flags, own_keys, written
from oomcast.common.catalog.gpus import option_name
from oomcast.frontend.plan.job import Changes, Job
from oomcast.frontend.plan.verdict import Result

_DEEPSPEED = ("zero", "offload")
_TRAINER_FLAGS = ("--output_dir", "--per_device_train_batch_size")
_FOUR_BITS = 'load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True'
# For a script, which has no key for these. Each line is what overrides/ does from outside.
_CODE = {
    "attention": "from_pretrained(..., attn_implementation={value!r})",
    "dtype": "from_pretrained(..., {dtype_key}=torch.{value})",
    "quantization": "from_pretrained(..., quantization_config=BitsAndBytesConfig({bits}))",
    "lora": 'model = get_peft_model(model, LoraConfig(r={value}, target_modules="all-linear"))',
    "max_length": "tokenizer(..., truncation=True, max_length={value})",
    "batch_size": "DataLoader(..., batch_size={value})",
    "checkpointing": 'model.gradient_checkpointing_enable({{"use_reentrant": False}})',
    "optimizer": "optimizer = {optimizer}(...)",
    "release": "{value}: tensor.detach().cpu(){site}",
}


def _keys(job: Job, result: Result, changes: Changes) -> tuple[Changes, Changes]:
    """Those that the job has keys for, in its keys, and those that need an edit elsewhere."""
    keys, rest = job.split(changes)
    if job.framework is None and result.setup.framework != "plain":
        for name, value in list(rest.items()):
            found = own_keys("trainer", name, value) if name in SETTINGS else {name: value}
            if found is not None:
                keys |= found
                del rest[name]
    return keys, rest


def _style(job: Job) -> str:
    if job.config is not None:
        return "yaml"
    if job.framework is not None:
        return "switches" if FRAMEWORKS[job.framework].style == "switches" else "flags"
    return "flags" if any(word.startswith(_TRAINER_FLAGS) for word in job.command) else "python"


def paste(job: Job, result: Result, changes: Changes) -> list[str]:
    changes = job.changes | changes  # what --set changed was part of the forecast
    keys, rest = _keys(job, result, changes)
    style, lines = _style(job), []
    if rest.keys() & set(_DEEPSPEED):
        stage, offload = rest.pop("zero", None), rest.pop("offload", None)
        if result.setup.parallelism.startswith("zero"):
            lines.append(
                f'"zero_optimization": {json.dumps(frameworks.zero_section(stage, offload))}'
            )
        else:
            config = json.dumps(frameworks.deepspeed_config(stage, offload))
            lines.append(f"echo {shlex.quote(config)} > ds_zero.json")
            keys["deepspeed"] = "ds_zero.json"
    if keys:
        found = written(keys, style)
        lines += [f"TrainingArguments(..., {found[0]})"] if style == "python" else found
    lines += [_code(result, name, value) for name, value in rest.items()]
    lines += [
        f"export {name}={shlex.quote(value)}" for name, value in job.variables(changes).items()
    ]
    if job.recipe is not None and "gpus" in changes:
        lines.append(shlex.join(_gpu_option(job, changes)))
    elif job.relaunched(changes) != job.command or changes.get("guard"):
        lines.append(shlex.join(_launch(job, changes)))
    return lines


def _code(result: Result, name: str, value: Any) -> str:
    leak = result.capture.last(Leak)
    half = "bfloat16" if result.gpu_spec and result.gpu_spec.capability >= (8, 0) else "float16"
    old = result.setup.versions.get("transformers", "").startswith("4.")
    bits = f"{_FOUR_BITS}, bnb_4bit_compute_dtype=torch.{half}"
    return _CODE.get(name, "{name}={value!r}").format(
        name=name,
        value=value,
        dtype_key="torch_dtype" if old else "dtype",
        bits=bits if value == "4bit" else "load_in_8bit=True",
        optimizer=frameworks.OPTIMIZER_CLASSES.get(str(value), value),
        site=f"  # {leak.tensor.site}" if leak and leak.tensor and leak.tensor.site else "",
    )


def _launch(job: Job, changes: Changes) -> list[str]:
    return [*(["oomcast", "run", "--"] if changes.get("guard") else []), *job.relaunched(changes)]


def _gpu_option(job: Job, changes: Changes) -> list[str]:
    assert job.request.gpu_spec is not None
    return ["--gpu", option_name(job.request.gpu_spec, changes.get("gpus", job.request.gpus))]


def exact_size(size: int) -> str:
    return f"{size // 2**30}GiB" if size % 2**30 == 0 else str(size)


def mended_command(job: Job, result: Result, changes: Changes) -> list[str] | None:
    """None when a file has to be edited."""
    changes = job.changes | changes
    keys, rest = _keys(job, result, changes)
    style = _style(job)
    if rest or (keys and style in ("yaml", "python")):
        return None
    before = [f"{name}={value}" for name, value in job.variables(changes).items()]
    flags = as_flags(keys, style)
    if job.recipe is not None:
        limit = job.request.memory_limit
        limited = ["--memory-limit", exact_size(limit)] if limit else []
        return [
            *before,
            "oomcast",
            "plan",
            *_gpu_option(job, changes),
            *limited,
            *_merged(job.recipe, flags),
        ]
    return [*before, *_merged(_launch(job, changes), flags)]


def _merged(words: list[str], flags: list[str]) -> list[str]:
    """The command with these flags, and without the earlier values that they replace."""
    names = {flag.replace("--no-", "--") for flag in flags if flag.startswith("--")}
    kept, dropping = [], False
    for word in words:
        if word.startswith("-"):
            dropping = word.partition("=")[0].replace("--no-", "--") in names
            if dropping:
                dropping = "=" not in word
                continue
        elif dropping:
            dropping = False
            continue
        kept.append(word)
    return kept + flags
