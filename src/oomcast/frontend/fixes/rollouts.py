"""The fixes for a job that generates its batches, and for its rollout engine."""

from __future__ import annotations

from oomcast.common.catalog.settings import Changes
from oomcast.common.terms import CauseId
from oomcast.frontend.diagnosis.causes import TRANSIENT
from oomcast.frontend.fixes import differences
from oomcast.frontend.fixes.facts import JobFacts
from oomcast.frontend.fixes.spec import FixSpec, Impact, scaled_setting

# Shares of a GPU for a rollout engine
SHARE_STEP = 0.2
UNKNOWN_SHARE = 0.6  # what the examples of jobs that share their GPUs with a trainer often set
MAX_SHARE = 0.95
_ENGINE: tuple[CauseId, ...] = ("rollout-engine",)


def _lower_share(job: JobFacts) -> Changes:
    share = job.get("engine_share") or min(job.get("usual_engine_share"), UNKNOWN_SHARE)
    lower = max(share - SHARE_STEP, share * 2 / 3)
    if free := job.get("free_share"):
        lower = min(lower, max(free - 0.05, 0.05))  # a little less than there was room for
    return {"engine_share": round(lower, 2)}


def _higher_share(job: JobFacts) -> Changes:
    share = job.get("engine_share") or job.get("usual_engine_share")
    return {"engine_share": round(min(share + SHARE_STEP, MAX_SHARE), 2)}


ENGINE = (
    FixSpec(
        "engine_length",
        causes=_ENGINE,
        changes=lambda job: scaled_setting(job, "engine_length", 1),
        already_on=lambda job: False,
        needs=("engine_short",),
    ),
    FixSpec(
        "higher_share",
        causes=_ENGINE,
        changes=_higher_share,
        already_on=lambda job: (job.get("engine_share") or 0) >= MAX_SHARE,
        needs=("engine_starved",),
    ),
    FixSpec(
        "lower_share",
        causes=_ENGINE,
        changes=_lower_share,
        already_on=lambda job: (job.get("engine_share") or 1) <= SHARE_STEP,
        unless=("engine_starved", "engine_loading"),
    ),
    FixSpec("keep_share", causes=_ENGINE, needs=("engine_sleeps",), own_key_only=True),
    FixSpec(
        "engine_sleep",
        causes=_ENGINE,
        changes={"engine_sleep": True},
        unless=("engine_sleeps", "engine_failed"),
        since={"trl": (0, 23)},
        own_key_only=True,
    ),
    FixSpec(
        "trainer_sleep",
        causes=_ENGINE,
        already_on=lambda job: bool(job.get("trainer_sleeps")),
        needs=("engine_failed",),
        own_key_only=True,
    ),
    FixSpec(
        "engine_gpus",
        causes=_ENGINE,
        changes=lambda job: {"engine_gpus": 2 * (job.get("engine_gpus") or 1)},
        already_on=lambda job: 1 < job.gpus <= (job.get("engine_gpus") or 1),
        needs=("engine_failed",),
    ),
    FixSpec("engine_apart", causes=_ENGINE, needs=("colocated",), own_key_only=True),
)

TRAINER = (
    FixSpec(
        "shorter_completions",
        causes=(*TRANSIENT, "long-batch"),
        changes=lambda job: scaled_setting(job, "completion_length", 0.75),
        impact=Impact.DATA,
        needs=("rollouts",),
    ),
    FixSpec("smaller_rollout", difference=differences.of_smaller_rollout),
    FixSpec("fewer_generations", impact=Impact.METHOD),
)
