"""Words the verdict: the first line of a report, and a line for each of a command's jobs."""

from __future__ import annotations

import os

from oomcast.common.capture.changes import Recovery
from oomcast.common.capture.memory import Failure
from oomcast.common.messages.text import Text, text
from oomcast.common.terms import TIGHT
from oomcast.frontend.diagnosis.engine import is_at_start
from oomcast.frontend.plan import endings, recovery
from oomcast.frontend.plan.verdict import Result


def memory_limit(result: Result) -> int | None:
    """Return the cap on PyTorch's memory, from `--memory-limit` or from the script's fraction."""
    usage, gpu_spec = result.fullest, result.gpu_spec
    if usage is None or gpu_spec is None:
        return result.started.memory_limit
    return usage.limit if result.room < gpu_spec.capacity else None


def describe_gpus(result: Result) -> Text:
    """Name the GPUs of the forecast, with their number, size and any memory limit."""
    gpu_spec, limit = result.gpu_spec, memory_limit(result)
    name, size = (gpu_spec.name, gpu_spec.capacity) if gpu_spec else ("GPU", result.room)
    kind = "plan.cards" if result.gpus > 1 else "plan.card"
    found = text(kind, count=result.gpus, name=name, size=size)
    return text("plan.limited", cards=found, limit=limit) if limit else found


def headline(result: Result) -> Text:
    found = _verdict(result)
    if not all(job.fits for job in result.jobs):
        return text("plan.in_job", verdict=found, number=result.number, count=len(result.jobs))
    if result.jobs and result.fits:
        return text("plan.in_largest_job", verdict=found, count=len(result.jobs))
    return found


def _verdict(result: Result) -> Text:
    cards, crash = describe_gpus(result), result.crash
    if result.will_crash and crash and crash.site:
        when = endings.progress(result.coverage)
        return text("plan.will_crash", site=_from_folder(crash.site, result), when=when)
    if result.verdict == "unknown":
        return text("plan.unknown", cards=cards)
    if result.fits:
        return _fitting(result)
    if result.failure is None:
        return text("plan.oom_guarded", cards=cards)
    where = text("plan.gpu_of", gpu=result.failure.gpu, cards=cards) if result.gpus > 1 else cards
    return text("plan.oom", when=_when(result, result.failure), where=where)


def _fitting(result: Result) -> Text:
    """Word the verdict on a job that fits. Only little margin is called tight."""
    usage, spare = result.fullest, max(result.room - result.needs, 0)
    sizes = {"cards": describe_gpus(result), "needs": result.needs, "spare": spare}
    if recovered := result.capture.last(Recovery):
        return text("changes.recovers", action=recovery.action(recovered), **sizes)
    if result.little_margin:
        full = usage is None or usage.needed_allocated > TIGHT * usage.limit
        return text("plan.tight" if full else "plan.tight_cache", **sizes)
    if result.partial:
        return text("plan.fits_so_far", how_far=_how_far(result), **sizes)
    trains = any(job.coverage.steps for job in result.jobs or [result])
    return text("plan.fits" if trains else "plan.fits_untrained", **sizes)


def _how_far(result: Result) -> Text:
    jobs = result.jobs or [result]
    job = next((job for job in jobs if job.partial), jobs[-1])
    steps, total = job.coverage.steps, job.coverage.total_steps
    found = text("plan.far_steps_of" if total else "plan.far_steps", steps=steps, total=total)
    return text("plan.far_job", steps=found, number=job.number) if result.jobs else found


def _when(result: Result, failure: Failure) -> Text:
    if is_at_start(failure):
        return text("rollouts.starts")
    if failure.moment.phase in ("setup", "evaluation", "checkpoint"):
        return text(f"plan.in_{failure.moment.phase}", step=failure.steps_done)
    total = result.coverage.total_steps if result.coverage.trainings <= 1 else None
    return text("plan.step_of" if total else "plan.step", step=failure.steps_done + 1, total=total)


def _from_folder(site: str, result: Result) -> str:
    """Shorten a "file:line" to start at the job's folder, or at its package."""
    return site.removeprefix(result.started.folder + os.sep).rpartition("-packages" + os.sep)[2]


def job_lines(result: Result) -> list[Text]:
    """Give each job of a command that has several a line, with its own verdict."""
    return [
        text("plan.job_line", number=job.number, command=job.name, outcome=job_outcome(job))
        for job in result.jobs
    ]


def job_outcome(job: Result) -> Text:
    if job.failure is not None:
        return text("plan.job_oom_at", when=_when(job, job.failure), needs=job.needs)
    if job.verdict == "unknown":
        kind = "plan.job_crashes" if job.will_crash else "plan.job_unknown"
        return text(kind, why=job.reasons[0])
    if job.partial and not job.little_margin:
        return text("plan.job_so_far", how_far=_how_far(job), needs=job.needs)
    return text(f"plan.job_{job.verdict}", needs=job.needs)
