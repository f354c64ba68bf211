"""The conditions under which a usually harmless fix changes a job's training.

Each rule takes the job and the fix's changes, and returns None if the training stays the same.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

from oomcast.common.catalog.settings import Changes
from oomcast.common.messages.text import text
from oomcast.common.terms import TraitId
from oomcast.frontend.fixes.facts import JobFacts
from oomcast.frontend.fixes.spec import Difference, Impact

# Each of these lists the traits that matter to a kind of change, the gravest first.
# Changing the number of micro-batches on each GPU:
_OTHER_SHARES: tuple[TraitId, ...] = (
    "ignores_count", "router_loss", "summed_loss", "own_loss", "count_per_gpu", "packed_batches",
)  # fmt: skip
# Changing which rows are in one micro-batch:
_OTHER_ROWS: tuple[TraitId, ...] = (
    *_OTHER_SHARES, "batch_norm", "mean_loss", "padded_length", "own_layers",
)  # fmt: skip
# The same, where the loss is one of these that TRL and ms-swift have for rollouts:
_OTHER_COMPLETIONS: tuple[TraitId, ...] = (
    "router_loss", "own_loss", "batch_norm", "padded_length", "own_layers",
)  # fmt: skip
_MEANS_OVER_COMPLETIONS = ("grpo", "dr_grpo", "rloo")
_MEANS_OVER_ROLLOUT = ("dapo", "cispo")  # These divide by the tokens of the whole rollout.
_FULL_ADAM = re.compile(r"adamw?(_(torch|torch_fused|hf|apex_fused))?", re.IGNORECASE)


def _first(
    job: JobFacts, traits: Sequence[TraitId], impact: Impact, **values: object
) -> Difference | None:
    found = next((trait for trait in traits if trait in job.traits), None)
    return Difference(impact, text(f"fixes.{found}", **values)) if found else None


def _growth(job: JobFacts, changes: Changes) -> float:
    """Return how many times as many micro-batches each GPU adds up in a step."""
    return float(changes["accumulation"] / (job.get("accumulation") or 1))


def of_regrouping(job: JobFacts, changes: Changes) -> Difference | None:
    """Judge grouping a step's rows into other micro-batches.

    The update is the same only if the loss is a sum over rows, divided by the count of labels in
    the whole step, and if no row's output depends on the others.
    """
    if "accumulation" not in changes:
        return Difference(Impact.WEIGHTING, text("fixes.fewer_rows"))
    if job.rollout_loss is not None:
        return _of_rollout_loss(job, (*_MEANS_OVER_COMPLETIONS, *_MEANS_OVER_ROLLOUT))
    found = _first(job, _OTHER_ROWS, Impact.WEIGHTING, factor=_growth(job, changes))
    if found is None and not job.counts_items:
        return Difference(Impact.WEIGHTING, text("fixes.mean_loss"))
    return found


def of_smaller_rollout(job: JobFacts, changes: Changes) -> Difference | None:
    """Judge generating a step's completions in several rollouts, all by the same weights."""
    return _of_rollout_loss(job, _MEANS_OVER_COMPLETIONS)


def _of_rollout_loss(job: JobFacts, unaffected: Sequence[str]) -> Difference | None:
    if job.rollout_loss not in unaffected:
        return Difference(Impact.WEIGHTING, text("rollouts.other_mean"))
    return _first(job, _OTHER_COMPLETIONS, Impact.WEIGHTING)


def of_ddp(job: JobFacts, changes: Changes) -> Difference | None:
    """Judge DDP in place of `nn.DataParallel`, which collates and scores all GPUs' rows at once."""
    if job.counts_items and not job.traits & set(_OTHER_ROWS):
        return None
    return Difference(Impact.WEIGHTING, text("fixes.own_rows"))


def of_more_gpus(job: JobFacts, changes: Changes) -> Difference | None:
    """Judge more GPUs. A step has more rows, unless each GPU takes fewer micro-batches."""
    if job.parallelism == "device-map":
        return None
    if "accumulation" not in changes:
        factor = changes["gpus"] // job.gpus
        return Difference(Impact.WEIGHTING, text("fixes.larger_batch", factor=factor))
    return _first(job, _OTHER_SHARES, Impact.WEIGHTING, factor=_growth(job, changes))


def of_fused_attention(job: JobFacts, changes: Changes) -> Difference | None:
    """Judge a fused kernel in place of eager attention. Only flash-attn has soft-capping."""
    capping: list[TraitId] = ["soft_capping"] if changes["attention"] == "sdpa" else []
    found = _first(job, [*capping, "attention_sinks"], Impact.METHOD)
    return found or _first(job, ["own_attention"], Impact.ROUNDING)


def of_recomputing(job: JobFacts, changes: Changes) -> Difference | None:
    """Judge gradient checkpointing, which runs each layer's forward pass twice."""
    if "batch_norm" in job.traits:
        return Difference(Impact.ROUNDING, text("fixes.batch_norm_twice"))
    return None


def of_zero(job: JobFacts, changes: Changes) -> Difference | None:
    """Judge ZeRO, or a further stage of it.

    ZeRO hands the optimizer flat shards, which only an elementwise rule does not notice. To offload
    them, accelerate swaps the optimizer for DeepSpeed's own (`map_pytorch_optim_to_deepspeed`).
    """
    optimizer = job.get("optimizer") or "adamw"
    offloads = bool(changes.get("offload")) and not job.get("offload")
    kept = _FULL_ADAM.fullmatch(optimizer) or (
        not offloads and (job.deepspeed or optimizer == "sgd")
    )
    if not kept:
        return Difference(Impact.METHOD, text("fixes.zero_optimizer", optimizer=optimizer))
    in_fp32 = job.complete and not job.get("precision") and "16" not in (job.get("dtype") or "")
    if job.deepspeed or in_fp32:
        return None
    return Difference(Impact.ROUNDING, text("fixes.zero_precision"))
