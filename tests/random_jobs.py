"""Draws jobs that change in random ways at random steps, and holds `plan` to `--every-step`."""

import random
from typing import NamedTuple

from oomcast.common.capture.memory import Usage
from oomcast.frontend.plan.verdict import judge

ANYWHERE = [
    "unfreeze",
    "freeze",
    "no checkpointing",
    "deeper",
    "counted passes",
    "model keeps features",
    "average of weights",
    "longer rows",
    "shorter rows",
    "more passes",
    "further term",
    "keeps logits",
    "heavy for a while",
    "heavy once",
    "heavy now and then",
    "longer data",
]
# A Trainer holds on to its model and its optimizer.
IN_LOOPS = ["new group", "new optimizer", "other optimizer", "new model"]


class Outcome(NamedTuple):
    verdict: str
    failing_step: int | None
    needed: int

    def matches(self, truth):
        return self[:2] == truth[:2] and abs(self.needed / truth.needed - 1) <= 0.02


def draw_job(seed):
    """Returns the name of a job in forecast/changing_jobs.py, and its options."""
    draw = random.Random(seed)
    job, steps = draw.choice(["changing_loop", "changing_trainer"]), draw.randint(24, 110)
    rows, uneven = 4 * draw.choice([12, 30, 240]), draw.random() < 0.5
    names = draw.sample(ANYWHERE + IN_LOOPS * (job == "changing_loop"), draw.choice([1, 1, 2, 3]))
    options = {
        "lengths": [draw.randint(40, 256) if uneven else 192 for _ in range(rows)],
        "steps": steps,
        "changes": {name: draw.randint(4, steps) for name in names},
        "accumulation": draw.choice([1, 1, 2, 4]),
    }
    if job == "changing_loop":
        options |= {"loader": draw.random() < 0.7, "clears": draw.choice(["before", "after"])}
    return job, options


def outcome(capture):
    result = judge(capture)
    step = result.failure.steps_done + 1 if result.failure else None
    return Outcome(result.verdict, step, capture.last(Usage).needed_allocated)


def compare(forecast, seed):
    """Returns the captures of a plain forecast, and of one that executes every step.

    The GPU's limit is drawn near what the job needs, so that about half of the jobs fail.
    """
    job, options = draw_job(seed)
    needed = forecast(job, {"every_step": True}, **options).last(Usage).needed_reserved
    limit = {"memory_limit": int(needed * random.Random(-seed).uniform(0.75, 1.2))}
    return [forecast(job, {**limit, "every_step": every}, **options) for every in (False, True)]
