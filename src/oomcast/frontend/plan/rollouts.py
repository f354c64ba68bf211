"""What a forecast shows of a job's rollouts and of its rollout engine."""

from __future__ import annotations

import re
import shutil
from typing import NamedTuple

from oomcast.common.capture.engine import STEPS, EngineBudget, ShareRange
from oomcast.common.capture.memory import ROLLOUT, Batch, Step
from oomcast.frontend.plan.job import Job
from oomcast.frontend.plan.verdict import Result

MARGIN = 2  # hundredths, that a recommended share keeps from either end of the range
_NAMES_VLLM = re.compile(r"\bvllm\b", re.IGNORECASE)
_ASKS_FOR_VLLM = re.compile(r"--use[-_]vllm(?![= ][Ff]alse)|vllm[- ]serve|vllm\.entrypoints")


class Rollout(NamedTuple):
    """The shape of one rank's rollout. Lengths are in tokens."""

    prompts: int
    generations: int
    prompt: int
    completion: int

    @classmethod
    def of(cls, batch: Batch | None) -> Rollout | None:
        shape = batch.shapes.get(ROLLOUT, []) if batch else []
        return cls(*shape) if len(shape) == len(cls._fields) else None

    @property
    def length(self) -> int:
        return self.prompt + self.completion


def longest_rollout(result: Result) -> Rollout | None:
    rollouts = filter(None, (Rollout.of(step.batch) for step in result.capture.all(Step)))
    return max(rollouts, key=lambda rollout: rollout.length, default=None)


def asks_for_vllm(job: Job) -> bool:
    """Say whether a job's command or config file shows that it uses vLLM."""
    in_config = job.config is not None and job.config.values.get("use_vllm") is True
    return in_config or bool(_ASKS_FOR_VLLM.search(" ".join(job.command)))


def with_vllm_program(command: list[str], path: str | None) -> list[str]:
    """Return `vllm serve ...` as a command that runs even where that program is not installed."""
    if command[:1] != ["vllm"] or shutil.which("vllm", path=path):
        return command
    return ["python", "-m", "vllm.entrypoints.cli.main", *command[1:]]


def missed_vllm(result: Result) -> bool:
    """Say whether a job ended because vLLM is not installed."""
    crash = result.crash
    is_import = crash is not None and crash.type in ("ImportError", "ModuleNotFoundError")
    return bool(crash and is_import and _NAMES_VLLM.search(crash.message))


class Engine(NamedTuple):
    """A job's rollout engine, with the shares that were found to work."""

    budget: EngineBudget
    shares: ShareRange | None  # None if the job does not set the share
    rollout: Rollout | None

    @classmethod
    def of(cls, result: Result) -> Engine | None:
        budget = result.capture.last(EngineBudget)
        if budget is None:
            return None
        return cls(budget, result.capture.last(ShareRange), longest_rollout(result))

    @property
    def sequence(self) -> int:
        """The tokens of the longest sequence that it is asked for."""
        return self.rollout.length if self.rollout else self.budget.max_model_len

    def sequences_at(self, share: float) -> int:
        """How many of those its cache holds at once. Any more wait for their turn."""
        size = min(self.sequence * self.budget.kv_per_token, self.budget.least_kv_cache)
        return max(self.budget.cache_at(share), 0) // max(size, 1)

    @property
    def recommended(self) -> float | None:
        """The least share whose cache holds a whole rollout, as far as the range allows.

        A larger cache would generate no faster. With no rollout to go by, it is the middle one.
        """
        if self.shares is None or self.shares.highest is None:
            return None
        wanted = (self.shares.lowest + self.shares.highest) / 2
        if self.rollout:
            rows = self.rollout.prompts * self.rollout.generations * self.budget.tensor_parallel
            wanted = self.budget.share_for(rows * self.sequence * self.budget.kv_per_token)
        low, high, step = (
            round(n * STEPS) for n in (self.shares.lowest, self.shares.highest, wanted)
        )
        margin = min(MARGIN, (high - low) // 2)
        return min(max(step, low + margin), high - margin) / STEPS
