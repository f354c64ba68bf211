"""Remedies that people often try, and why they will not help this failure."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from oomcast.common.messages.text import Text, text
from oomcast.frontend.diagnosis.causes import TRANSIENT, Cause
from oomcast.frontend.explain.parse.failures import LoggedFailure
from oomcast.frontend.explain.parse.job import Job


def futile_for(
    causes: Sequence[Cause], job: Job, logged: LoggedFailure | None = None
) -> Iterator[Text]:
    first = causes[0].id
    if first in ("not-oom", "host-memory"):
        yield text("remedies.futile_gpu")
    elif first == "leak":
        yield text("futile.leak")
    elif first not in ("other-process", "placement"):
        yield from _allocator(first, job, logged)
        if causes[0].confidence != "low":  # what follows holds only if the cause does
            yield from _by_cause(first, job, logged)


def _allocator(cause: str, job: Job, logged: LoggedFailure | None) -> Iterator[Text]:
    allocator = job.get("allocator")
    needs = logged.size("allocated") + logged.size("requested") if logged else 0
    over = needs - logged.limit if logged and logged.size("allocated") and logged.limit else None
    if allocator and "max_split_size_mb" in allocator.value:
        yield text("remedies.futile_split", source=allocator.line.place())
    elif over is not None and over <= 0 and cause != "fragmentation":
        yield text("remedies.futile_postpone")
    yield text("futile.allocator", over=over) if over and over > 0 else text("futile.empty_cache")


def _by_cause(cause: str, job: Job, logged: LoggedFailure | None) -> Iterator[Text]:
    if cause in ("weights", "optimizer", "data-parallel"):
        yield text("futile.batch")
    if cause in ("weights", "optimizer") and not (job.on("deepspeed") or job.on("fsdp")):
        yield text("futile.cards_copies")
    if cause in (*TRANSIENT, "long-batch"):
        if job.batch == 1:
            yield text("futile.accumulation")
        if job.ranks > 1 or job.visible > 1:
            yield text("remedies.futile_more_gpus")
        if cause != "activations" and not job.on("4bit"):
            yield text("remedies.futile_quantize")
    if logged and logged.marked("collecting"):
        yield text("futile.eval_batch")
