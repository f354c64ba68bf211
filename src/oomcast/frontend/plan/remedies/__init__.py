"""What could be changed in a job that does not fit, with a rough effect and cost for each.

Effects and slowdowns are rules of thumb. They order the candidates, and a forecast decides.
"""

from __future__ import annotations

from oomcast.frontend.plan.job import Job
from oomcast.frontend.plan.remedies import gpus, state, step
from oomcast.frontend.plan.remedies.remedy import Remedy
from oomcast.frontend.plan.verdict import Result

__all__ = ["Remedy", "remedies"]

# In the order in which effects compose. Each yields its milder remedies first.
_TABLE = (
    step.leak, step.evaluation, gpus.launcher, step.batch, step.length, step.guard,
    step.checkpointing, step.kernels, state.precision, state.adapters, state.optimizer,
    gpus.zero, gpus.more_gpus, step.allocator,
)  # fmt: skip


def remedies(job: Job, result: Result) -> list[Remedy]:
    return [remedy for source in _TABLE for remedy in source(job, result)]
