"""What to try for each cause, in the framework's own keys."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from typing import Any

from oomcast.common.catalog.frameworks import FRAMEWORKS, Style, own_keys
from oomcast.common.messages.text import text
from oomcast.frontend.diagnosis.causes import TRANSIENT, Cause
from oomcast.frontend.explain.answer import Fix
from oomcast.frontend.explain.parse.job import Job
from oomcast.frontend.fixes.writing import as_lines

MAX_FIXES = 5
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
# Failures whose wording says more than their cause does, by their kind in formats.FORMATS.
BY_KIND = {
    "shared_memory": "more_shm",
    "timeout": "find_rank",
    "host": "less_ram",
    "oom_killer": "less_ram",
    "kernel_limit": "",
    "exception": "",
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
    "more_shm": "docker run --shm-size 16g ...",
    "find_rank": "export NCCL_DEBUG=INFO",
    "confirm_kill": "sudo dmesg -T | grep -i 'killed process'",
    "blocking": "export CUDA_LAUNCH_BLOCKING=1",
}
CHANGES_TRAINING = (
    "half_weights quantize small_optimizer lora precision shorter one_gpu eval_loss_only"
)
_SWIFT_2 = {"attn_impl": ("use_flash_attn", True), "use_liger_kernel": ("use_liger", True)}
YOUR_COMMAND = "<your command>"


def fixes_for(
    causes: Sequence[Cause],
    job: Job,
    backend: str | None = "cuda",
    script: str = "",
    kind: str = "",
) -> list[Fix]:
    """For the first cause, with the best one for each other cause that is likely too."""
    first, *others = (
        [name for name in FIXES[cause.id].split() if not _needless(name, job)] for cause in causes
    )
    for cause, names in zip(causes[1:], others, strict=True):
        if cause.id in TRANSIENT and causes[0].id == "long-batch" and cause is causes[1]:
            first[:0] = names[:1]  # the long batch is too large because of this part
        elif cause.confidence != "low" and causes[0].confidence != "high":
            first += names[:1]
    names = BY_KIND[kind].split() if kind in BY_KIND else first
    if backend not in ("cuda", "hip"):
        names = [name for name in names if name not in ("run", "expandable")]
    values = {
        "command": YOUR_COMMAND,
        "model": shlex.quote(setting.value) if (setting := job.get("model")) else "MODEL",
        "backend": (backend or "cuda").upper(),
        "gpus": job.visible if job.visible > 1 else "gpu",
        "script": f"{shlex.quote(script or 'train.py')} <your arguments>",
    }
    fixes = []
    for name in list(dict.fromkeys(names))[:MAX_FIXES]:
        lines = [COMMANDS[name].format(**values)] if name in COMMANDS else _keys(name, job)
        fixes.append(Fix(text(f"remedies.{name}"), name not in CHANGES_TRAINING.split(), lines))
    return sorted(fixes, key=lambda fix: not fix.same_training)


def _needless(name: str, job: Job) -> bool:
    """The log shows that the job does this already."""
    half = job.frugal_defaults or "16" in job.word("dtype")
    return {
        "checkpointing": job.checkpointing,
        "precision": half or job.on("bf16") or job.on("fp16") or not job.spelled_out,
        "half_weights": half or job.on("bits") or job.on("4bit"),
        "quantize": job.number("bits") == 4 or job.on("4bit"),
        "shard_weights": job.zero_stage == 3 or job.on("fsdp"),
        "shard_state": job.offloads,
        "small_optimizer": "8bit" in job.word("optimizer") or job.on("deepspeed"),
        "lora": job.adapters,
        "fused_loss": job.on("fused_loss"),
        "fused_attention": job.flash,
        "smaller_batch": job.batch == 1,
        "eval_batch": job.number("eval_batch_size") == 1,
        "expandable": "expandable_segments:true" in job.word("allocator"),
    }.get(name, False)


def _keys(name: str, job: Job) -> list[str]:
    settings = SETTINGS.get(name, {})
    if name == "smaller_batch" and (batch := job.batch):
        parts = next((n for n in range(2, min(batch, 64)) if batch % n == 0), batch)
        accumulation = (job.number("accumulation") or 1) * parts
        settings = {"batch_size": batch // parts, "accumulation": accumulation}
    if name == "fused_attention" and job.versions.get("torch", (9,)) < (2, 1, 1):
        settings = {"attention": "flash_attention_2"}
    keys: dict[str, Any] = {}
    for setting, value in settings.items():
        keys |= own_keys(job.framework, setting, value) or {}
    if name == "shorter" and (seen := job.get("max_length") or job.get("input_length")):
        keys = {seen.key: int(seen.value) * 3 // 4} if seen.value.isdecimal() else {}
    if "sft_type" in job.settings:
        keys = dict(_SWIFT_2.get(key, (key, value)) for key, value in keys.items())
    older = next((key for key in ("sft_type", "train_type") if key in job.settings), None)
    if older and "tuner_type" in keys:
        keys[older] = keys.pop("tuner_type")
    return as_lines(keys, _style(job)) if keys else []


def _style(job: Job) -> Style:
    """As the person wrote their own settings."""
    if seen := job.get("batch_size") or job.get("max_length") or job.get("method"):
        return "flags" if seen.flag else "python" if f"{seen.key}=" in seen.line.text else "yaml"
    return "python" if job.framework == "trainer" else FRAMEWORKS[job.framework].style
