"""What to try for each cause, in the framework's own keys, and what is not worth trying."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Sequence
from typing import Any

from oomcast.catalog.frameworks import FRAMEWORKS, own_keys, written
from oomcast.catalog.text import Text, text
from oomcast.diagnosis.causes import Cause
from oomcast.logs import figures
from oomcast.logs.answer import Fix
from oomcast.logs.job import Job

MOST_FIXES = 5
_STEP = "run smaller_batch"
FIXES = {
    "weights": "half_weights quantize shard_weights",
    "optimizer": "shard_state small_optimizer lora",
    "activations": f"checkpointing precision {_STEP} shorter",
    "attention": f"fused_attention checkpointing {_STEP} shorter",
    "logits": f"fused_loss {_STEP} shorter",
    "long-batch": f"{_STEP} scan shorter",
    "leak": "detach",
    "fragmentation": "expandable smaller_batch",
    "evaluation": "eval_accumulation eval_loss_only eval_batch",
    "checkpoint": "load_on_cpu sharded_save",
    "data-parallel": "torchrun one_gpu",
    "placement": "set_device balance",
    "other-process": "look",
    "host-memory": "confirm_kill less_ram",
    "not-oom": "blocking",
}
# The settings of catalog/frameworks.py that each fix changes.
SETTINGS: dict[str, dict[str, Any]] = {
    "half_weights": {"dtype": "bfloat16"},
    "quantize": {"quantization": "4bit"},
    "small_optimizer": {"optimizer": "adamw_8bit"},
    "lora": {"lora": 16},
    "checkpointing": {"checkpointing": True},
    "precision": {"precision": "bf16"},
    "fused_attention": {"attention": "sdpa"},
    "fused_loss": {"fused_loss": True},
    "eval_accumulation": {"eval_accumulation": 1},
    "eval_loss_only": {"eval_loss_only": True},
    "eval_batch": {"eval_batch_size": 1},
}
COMMANDS = {
    "run": "oomcast run -- {command}",
    "scan": "oomcast scan DATA --model {model}",
    "expandable": "export PYTORCH_{backend}_ALLOC_CONF=expandable_segments:True",
    "torchrun": "torchrun --nproc_per_node {gpus} {script}",
    "one_gpu": "export CUDA_VISIBLE_DEVICES=0",
    "set_device": 'torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))',
    "load_on_cpu": 'torch.load(path, map_location="cpu")',
    "look": "nvidia-smi",
    "confirm_kill": "sudo dmesg -T | grep -i 'killed process'",
    "blocking": "export CUDA_LAUNCH_BLOCKING=1",
}
CHANGES_TRAINING = (
    "half_weights quantize small_optimizer lora precision shorter one_gpu eval_loss_only"
)
_PER_BATCH = ("activations", "attention", "logits", "long-batch")
_COMMAND = "<your command>"


def fixes_for(
    causes: Sequence[Cause], job: Job, backend: str | None = "cuda", script: str = ""
) -> list[Fix]:
    """For the first cause, and the best one or two for each other cause that is likely too."""
    names = [name for name in FIXES[causes[0].id].split() if not _needless(name, job)]
    for cause in causes[1:]:
        if cause.confidence != "low" or causes[0].confidence != "high":
            names += [name for name in FIXES[cause.id].split() if not _needless(name, job)][:1]
    if backend not in ("cuda", "hip"):
        names = [name for name in names if name not in ("run", "look", "expandable")]
    values = {
        "command": _COMMAND,
        "model": shlex.quote(setting.value) if (setting := job.get("model")) else "MODEL",
        "backend": (backend or "cuda").upper(),
        "gpus": job.visible if job.visible > 1 else "gpu",
        "script": f"{shlex.quote(script or 'train.py')} <your arguments>",
    }
    fixes = []
    for name in list(dict.fromkeys(names))[:MOST_FIXES]:
        lines = [COMMANDS[name].format(**values)] if name in COMMANDS else _keys(name, job)
        fixes.append(Fix(text(f"remedies.{name}"), name not in CHANGES_TRAINING.split(), lines))
    return sorted(fixes, key=lambda fix: not fix.same_training)


def _needless(name: str, job: Job) -> bool:
    """The log shows that the job does this already."""
    by_default = job.framework in ("llama-factory", "ms-swift") and not job.get("checkpointing")
    return {
        "checkpointing": job.on("checkpointing") or (by_default and not job.on("no_checkpointing")),
        "precision": job.on("bf16") or job.on("fp16") or not job.spelled_out or by_default,
        "half_weights": "16" in job.word("dtype") or by_default or job.on("bits") or job.on("4bit"),
        "quantize": job.number("bits") == 4 or job.on("4bit"),
        "shard_weights": job.zero_stage == 3 or job.on("fsdp"),
        "shard_state": figures.offloads(job),
        "small_optimizer": "8bit" in job.word("optimizer") or job.on("deepspeed"),
        "lora": job.adapters,
        "fused_loss": job.on("fused_loss"),
        "fused_attention": "fa2" in job.word("attention") or "flash" in job.word("attention"),
        "smaller_batch": _batch(job) == 1,
        "eval_batch": job.number("eval_batch_size") == 1,
        "expandable": "expandable_segments:true" in job.word("allocator"),
    }.get(name, False)


def _batch(job: Job) -> int | None:
    default = 1 if job.framework == "ms-swift" and job.command else None
    return job.number("batch_size") or default


def _keys(name: str, job: Job) -> list[str]:
    settings = SETTINGS.get(name, {})
    if name == "smaller_batch" and (batch := _batch(job)):
        parts = next((n for n in range(2, min(batch, 64)) if batch % n == 0), batch)
        settings = {"batch_size": batch // parts, "accumulation": (job.number("accumulation") or 1) * parts}  # fmt: skip
    if name == "fused_attention" and job.versions.get("torch", (9,)) < (2, 1, 1):
        settings = {"attention": "flash_attention_2"}
    keys: dict[str, Any] = {}
    for setting, value in settings.items():
        keys |= own_keys(job.framework, setting, value) or {}
    if name == "shorter" and (seen := job.get("max_length") or job.get("input_length")):
        keys = {seen.key: int(seen.value) * 3 // 4} if seen.value.isdecimal() else {}
    for older in ("sft_type", "train_type"):  # ms-swift 2 and 3
        if older in job.settings and "tuner_type" in keys:
            keys[older] = keys.pop("tuner_type")
    return written(keys, _style(job)) if keys else []


def _style(job: Job) -> str:
    """As the person wrote their own settings."""
    if seen := job.get("batch_size") or job.get("max_length") or job.get("method"):
        return "flags" if seen.flag else "python" if f"{seen.key}=" in seen.line.text else "yaml"
    return "python" if job.framework == "trainer" else FRAMEWORKS[job.framework].style


def futile_for(causes: Sequence[Cause], job: Job, shortfall: int) -> Iterator[Text]:
    """`shortfall` is what the request would still lack if the cache were in one piece."""
    first = causes[0].id
    if first in ("not-oom", "host-memory"):
        yield text("remedies.futile_gpu")
        return
    allocator = job.get("allocator")
    if shortfall > 0:
        yield text("futile.allocator", over=shortfall)
    elif allocator and "max_split_size_mb" in allocator.value:
        yield text("remedies.futile_split", source=allocator.line.place())
    elif first in _PER_BATCH and any(cause.id == "fragmentation" for cause in causes):
        yield text("remedies.futile_postpone")
    if first != "other-process":
        yield text("futile.empty_cache")
    if first in ("weights", "optimizer", "leak") or (first == "data-parallel"):
        yield text("futile.leak" if first == "leak" else "futile.batch")
    if first in _PER_BATCH and _batch(job) == 1:
        yield text("futile.accumulation")
    if first in _PER_BATCH and (job.ranks > 1 or job.visible > 1):
        yield text("remedies.futile_more_gpus")
    elif first in ("weights", "optimizer"):
        yield text("futile.cards_copies")
    if first in ("attention", "logits", "long-batch") and not job.on("4bit"):
        yield text("remedies.futile_quantize")
    if any(_mentions(line, "clues.collecting") for line in causes[0].evidence):
        yield text("futile.eval_batch")


def _mentions(words: Text, id: str) -> bool:
    return words.id == id or any(isinstance(v, Text) and v.id == id for v in words.values.values())
