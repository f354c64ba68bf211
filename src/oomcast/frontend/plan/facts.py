"""Describes a forecast job, and its failure, for the rules in frontend/fixes."""

from __future__ import annotations

import re

from oomcast.common.capture.advice import Trait
from oomcast.common.catalog.frameworks import OLDEST_TORCH_FOR_SDPA
from oomcast.common.catalog.settings import SETTINGS
from oomcast.common.terms import TraitId
from oomcast.frontend.diagnosis.engine import is_the_engines
from oomcast.frontend.fixes.facts import JobFacts
from oomcast.frontend.fixes.futile import FailureFacts
from oomcast.frontend.plan.estimate import STATE, breakdowns
from oomcast.frontend.plan.settings import lengths
from oomcast.frontend.plan.verdict import Result


def job_facts(result: Result) -> JobFacts:
    setup = result.setup
    settings = {
        name: getattr(setup, spec.setup_field)
        for name, spec in SETTINGS.items()
        if spec.setup_field is not None
    }
    settings["guard"] = result.started.guard
    deepspeed = setup.parallelism.startswith("zero")
    if deepspeed:
        settings["zero"] = int(setup.parallelism.removeprefix("zero"))
    if setup.offload:
        settings["offload"] = "all" if len(setup.offload) > 1 else "optimizer"
    return JobFacts(
        settings=settings,
        complete=True,
        has_trainer=result.has_trainer,
        has_lightning=setup.framework == "lightning",
        trains_all_weights=setup.trainable > setup.parameters / 2,
        counts_items=setup.counts_items,
        rollout_loss=setup.rollout_loss if setup.algorithm else None,
        traits=traits_of(result),
        step_lengths=lengths(result),
        versions={name: _numbers(version) for name, version in setup.versions.items()},
        gpus=result.gpus,
        parallelism=setup.parallelism,
        deepspeed=deepspeed,
        fsdp=setup.parallelism.startswith("fsdp"),
        supports_sdpa=not () < _numbers(setup.versions.get("torch", "")) < OLDEST_TORCH_FOR_SDPA,
        supports_bf16=result.gpu_spec is None or result.gpu_spec.capability >= (8, 0),
    )


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:3]))


def traits_of(result: Result) -> frozenset[TraitId]:
    return frozenset(trait.id for trait in result.capture.all(Trait))


def failure_facts(result: Result) -> FailureFacts | None:
    """Describe a forecast's failure. None if it recorded none, as when the guard gave up.

    It is None for a failure of the rollout engine too, whose size is none of the trainer's doing.
    """
    usage = result.fullest
    if usage is None or result.failure is None or is_the_engines(result.failure):
        return None
    transient = max(
        sum(size for kind, size in breakdown.items() if kind not in (*STATE, "engine"))
        for breakdown in breakdowns(result)
    )
    return FailureFacts(
        cause=result.cause,
        forecast=True,
        excess=usage.needed_allocated - usage.limit,
        oversized_batch=round(transient) if transient > usage.limit else None,
        collects_logits=result.cause == "evaluation" and _collects_logits(result),
    )


def _collects_logits(result: Result) -> bool:
    """Say whether a tensor of logits has more rows than a batch has, and so holds many batches."""
    assert result.failure is not None
    tensors = [*result.failure.moment.tensors, *filter(None, [result.failure.tensor])]
    rows = result.setup.eval_batch_size or 1
    return any(t.kind == "logits" and len(t.shape) == 3 and t.shape[0] > rows for t in tensors)
