"""Lists what a log shows of the machine, the kind of job and the failure, for the fixes."""

from __future__ import annotations

from oomcast.common.catalog.frameworks import FORECAST_WITH_VLLM, OLDEST, OLDEST_GUARDED
from oomcast.frontend.explain.parse import frame_patterns
from oomcast.frontend.explain.parse.failures import LoggedFailure
from oomcast.frontend.explain.parse.job import Job
from oomcast.frontend.fixes.facts import Circumstance


def circumstances_of(job: Job, logged: LoggedFailure | None) -> frozenset[Circumstance]:
    """Return the circumstances that hold. `logged` is None for a memory snapshot."""
    holds: dict[Circumstance, object] = {
        "windows": "windows" in job.signs,
        "wsl": "wsl" in job.signs,
        "unified": "unified" in job.signs,
        "unguarded": not job.guarded,
        "sharded": job.shards_weights,
        "diffusion": job.spec.trains == "diffusion",
        "has_blocks": "has_blocks" in job.signs,
        "rollouts": job.rollouts,
        "dynamic_batch": job.on("dynamic_batch"),
        "colocated": job.colocated_engine,
        "engine_sleeps": job.engine_sleeps,
        "workers": job.on("workers") if job.get("workers") else job.spec.default_workers,
    }
    found = {name for name, held in holds.items() if held}
    if logged:
        found |= {name for name, held in _of_failure(logged).items() if held}
    too_old = any(job.versions.get(name, first) < first for name, first in OLDEST.items())
    if any(job.versions.get(name, first) < first for name, first in OLDEST_GUARDED.items()):
        found.add("unguarded")
    elsewhere = found & {"windows", "not_cuda", "exporting"}
    has_engine = job.has_engine or "engine_failed" in found
    if elsewhere or not job.supported or (has_engine and job.framework not in FORECAST_WITH_VLLM):
        found.add("unsupported")
    elif too_old:
        found |= {"unsupported", "too_old"}
    return frozenset(found)


def _of_failure(logged: LoggedFailure) -> dict[Circumstance, object]:
    kind, backend = logged.message.kind, logged.message.backend
    phase, frame = logged.phase
    resuming = logged.progress.doing == "resumed" or logged.marked("unpickling")
    if phase == "checkpoint" and frame:
        resuming = frame_patterns.marked([frame], "resuming")
    whole_traceback = len(logged.frames) > 3 and logged.frames[0].function == "<module>"
    pinning = logged.pinning
    return {
        "windows": kind in ("page_file", "access_violation"),
        # This is mostly seen where the driver competes with the system for RAM.
        "unified": kind == "kernel_log",
        "not_cuda": backend in ("mps", "npu", "xpu"),
        "apple": backend == "mps",
        "own_loop": whole_traceback and logged.job.framework == "plain",
        "engine_sleeps": kind == "engine_wake" or logged.marked("engine_waking"),
        "engine_starved": kind in ("engine_no_cache", "engine_short_cache"),
        "engine_short": kind == "engine_short_cache",
        "engine_loading": logged.in_engine and logged.marked("engine_weights"),
        "engine_failed": logged.in_engine,
        "exporting": logged.exporting,
        "saving": not resuming and (phase == "checkpoint" or logged.progress.doing == "checkpoint"),
        "resuming": resuming,
        "pinning": pinning,
        "offloaded_activations": pinning and "unsloth" in pinning.module,
        "killed": kind in ("killed", "worker_died"),
        "in_sdpa": logged.marked("sdpa"),
    }
