"""The fixes that only `explain` suggests, because a forecast never meets their failures.

They are a part of the table in table.py: `FIRST` come before its own rows, and `LAST` after them.
The changes here are named as the settings of a log are, in explain/parse/settings.py.
"""

from __future__ import annotations

from oomcast.common.catalog.settings import Changes
from oomcast.common.terms import CauseId
from oomcast.frontend.diagnosis.causes import TRANSIENT
from oomcast.frontend.fixes import rollouts
from oomcast.frontend.fixes.facts import JobFacts
from oomcast.frontend.fixes.spec import FixSpec, Impact, scaled_setting

MAX_SWAPPED_BLOCKS = 35  # FLUX.1's
_HOST: tuple[CauseId, ...] = ("host-memory",)
_ANY_STEP: tuple[CauseId, ...] = (*TRANSIENT, "long-batch")


def _swap_more(job: JobFacts) -> Changes:
    half_way = ((job.get("swapped_blocks") or 0) + MAX_SWAPPED_BLOCKS + 1) // 2
    return {"swapped_blocks": half_way}


def _lower_resolution(job: JobFacts) -> Changes:
    side = job.get("resolution")
    return {"resolution": max(64, side * 3 // 4 // 64 * 64)} if side else {}


FIRST = (
    *rollouts.ENGINE,
    # Merging and exporting
    FixSpec("export_share", causes=("checkpoint",), needs=("exporting",), own_key_only=True),
    FixSpec(
        "merge_on_cpu",
        causes=("checkpoint",),
        needs=("exporting",),
        command='from_pretrained(..., device_map="cpu")',
    ),
    FixSpec("merge_apart", causes=("checkpoint",), needs=("exporting",)),
    # Diffusion models
    FixSpec(
        "swap_blocks",
        causes=("weights", "optimizer", "activations"),
        changes=_swap_more,
        already_on=lambda job: (job.get("swapped_blocks") or 0) >= MAX_SWAPPED_BLOCKS,
        needs=("has_blocks",),
        own_key_only=True,
    ),
    FixSpec(
        "fp8_base",
        causes=("weights",),
        impact=Impact.ROUNDING,
        already_on=lambda job: bool(job.get("fp8")) or job.trains_all_weights,
        own_key_only=True,
    ),
    # Attention
    FixSpec(
        "flash_attention",
        causes=("attention",),
        changes={"attention": "flash_attention_2"},
        needs=("in_sdpa",),
        unless=("not_cuda", "diffusion", "windows"),
        since={"transformers": (4, 36)},
    ),
    # The machine's RAM
    FixSpec("plain_checkpointing", causes=_HOST, needs=("offloaded_activations",)),
    FixSpec(
        "no_pinning", causes=_HOST, needs=("pinning", "wsl"), unless=("offloaded_activations",)
    ),
    FixSpec("page_file", causes=_HOST, needs=("windows",)),
    FixSpec("wsl_memory", causes=_HOST, needs=("wsl",)),
    FixSpec(
        "release_cache",
        causes=_HOST,
        needs=("unified",),
        unless=("apple",),
        command="torch.cuda.empty_cache()",
    ),
    FixSpec(
        "cap_cache",
        causes=_HOST,
        needs=("unified",),
        unless=("apple",),
        command="torch.cuda.set_per_process_memory_fraction(0.8)",
    ),
)

LAST = (
    FixSpec("entropy_chunks", causes=("logits",), own_key_only=True),
    FixSpec(
        "fewer_tokens",
        causes=_ANY_STEP,
        changes=lambda job: scaled_setting(job, "batch_tokens", 0.5),
        impact=Impact.WEIGHTING,
        needs=("dynamic_batch",),
    ),
    *rollouts.TRAINER,
    FixSpec(
        "cache_latents",
        causes=("weights", "activations"),
        impact=Impact.WEIGHTING,
        already_on=lambda job: bool(job.get("latents")),
        own_key_only=True,
    ),
    FixSpec(
        "lower_resolution",
        causes=_ANY_STEP,
        changes=_lower_resolution,
        impact=Impact.DATA,
        already_on=lambda job: False,
        needs=("diffusion",),
    ),
    FixSpec("more_shards", causes=("weights", "optimizer"), needs=("sharded",)),
    # Failures that the job's own GPU memory did not cause
    FixSpec("look", causes=("other-process",)),
    FixSpec(
        "confirm_kill",
        causes=_HOST,
        needs=("killed",),
        unless=("windows",),
        command="sudo dmesg -T | grep -i 'killed process'",
    ),
    FixSpec("fewer_workers", causes=_HOST, needs=("workers",), own_key_only=True),
    FixSpec("less_ram", causes=_HOST),
    FixSpec("more_shm", message_kinds=("shared_memory",), command="docker run --shm-size 16g ..."),
    FixSpec("find_rank", message_kinds=("timeout",), command="export NCCL_DEBUG=INFO"),
    FixSpec(
        "blocking",
        causes=("not-oom",),
        unless=("not_cuda",),
        command="export CUDA_LAUNCH_BLOCKING=1",
    ),
)
