"""Diagnoses the failure in a capture, whether of a forecast or of a real run."""

from __future__ import annotations

from oomcast.common.capture.file import Capture
from oomcast.common.capture.job import Setup
from oomcast.common.capture.memory import Failure, Leak, Timeline, Usage
from oomcast.common.messages.text import text
from oomcast.common.terms import KINDS
from oomcast.frontend.diagnosis.causes import TRANSIENT, Cause, rank
from oomcast.frontend.diagnosis.engine import engine_clues, is_the_engines
from oomcast.frontend.diagnosis.evidence import Evidence
from oomcast.frontend.diagnosis.rules import diagnose

MAX_GRADIENT_BYTES = 4  # for each parameter


def diagnose_run(capture: Capture) -> list[Cause]:
    """Return the first failure's cause, then those that contribute. Empty if nothing failed."""
    failure = capture.first_failure()
    if failure is None:
        return []
    fallback = Cause("activations", "low", [text("causes.no_breakdown")])
    evidence = _evidence(capture, failure)
    clues = list(engine_clues(capture, failure, evidence.limit))
    return (rank(clues) if is_the_engines(failure) else diagnose(evidence, clues)) or [fallback]


def _evidence(capture: Capture, failure: Failure) -> Evidence:
    setup, moment = capture.setup(), failure.moment
    usage, leak = capture.usage_of(failure.gpu), capture.leak_of(failure.gpu)
    peaks = _peaks_by_kind(capture, failure, usage)
    if setup.parallelism == "data-parallel" and setup.trainable:  # the rest are its own copies
        peaks["gradients"] = min(peaks["gradients"], setup.trainable * MAX_GRADIENT_BYTES)
    return Evidence(
        limit=usage.limit if usage else moment.reserved,
        phase=moment.phase,
        step=failure.steps_done + 1,
        requested=failure.requested,
        allocated=moment.allocated,
        reserved=moment.reserved,
        weights=peaks["weights"],
        state=peaks["gradients"] + peaks["optimizer"],
        building_state=_building_state(failure, setup),
        step_needs=failure.step_needs,
        typical_needs=usage.typical_allocated if usage else 0,
        length=moment.batch.length if moment.batch else 0,
        typical_length=usage.typical_length if usage else 0,
        growth=leak.bytes_per_step if leak else 0,
        growing=_leak_source(leak) if leak else None,
        transient={kind: peaks[kind] for kind in TRANSIENT} if moment.phase != "setup" else {},
        parallelism=setup.parallelism,
        other_gpus=[other.needed_allocated for other in capture.usages() if other is not usage],
    )


def _leak_source(leak: Leak) -> str | None:
    return leak.holder or (leak.tensor.site if leak.tensor else None)


def _building_state(failure: Failure, setup: Setup) -> bool:
    """Whether the job had begun to allocate gradients or optimizer state.

    DeepSpeed, FSDP and DDP make optimizer state and gradient buckets before the first step.
    """
    kinds = ["gradients", "optimizer"]
    if setup.world_size > 1:
        kinds.append("buffers")
    if failure.tensor and failure.tensor.kind in kinds:
        return True
    return any(failure.moment.breakdown.get(kind) for kind in ("gradients", "optimizer"))


def _peaks_by_kind(capture: Capture, failure: Failure, usage: Usage | None) -> dict[str, int]:
    """Return the peak of each kind of tensor. The kinds peak at different moments."""
    at_failure = dict(failure.moment.breakdown)
    if failure.tensor:
        at_failure[failure.tensor.kind] = at_failure.get(failure.tensor.kind, 0) + failure.requested
    views = [at_failure]
    for timeline in capture.all(Timeline):
        if timeline.gpu == failure.gpu:
            views.append({kind: max(sizes, default=0) for kind, sizes in timeline.series.items()})
    if usage and usage.peak and usage.peak.phase not in ("evaluation", "checkpoint"):
        views.append(usage.peak.breakdown)
    return {kind: max(view.get(kind, 0) for view in views) for kind in KINDS}
