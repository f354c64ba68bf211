"""Says how far a rollout engine is the cause of a forecast's failure."""

from __future__ import annotations

from collections.abc import Iterator

from oomcast.common.capture.engine import CACHE, FREE_CHECK, EngineBudget, ShareRange
from oomcast.common.capture.file import Capture
from oomcast.common.capture.memory import Failure
from oomcast.common.messages.text import Text, text
from oomcast.frontend.diagnosis.causes import FAIR, PROOF, Clue
from oomcast.frontend.diagnosis.rules import LARGE


def is_the_engines(failure: Failure) -> bool:
    """Whether it was the engine that failed, and not the trainer."""
    return failure.tensor is not None and failure.tensor.kind == "engine"


def is_at_start(failure: Failure) -> bool:
    """Whether the engine failed to start. A trial of a kernel may have ended the setup before."""
    is_check = failure.tensor is not None and failure.tensor.module == FREE_CHECK
    return is_check or (is_the_engines(failure) and failure.moment.phase == "setup")


def engine_clues(capture: Capture, failure: Failure, limit: int) -> Iterator[Clue]:
    budget, shares = capture.last(EngineBudget), capture.last(ShareRange)
    held = failure.moment.breakdown.get("engine", 0)
    if budget is not None and is_the_engines(failure):
        yield Clue("rollout-engine", PROOF, _why_it_failed(budget, failure, limit))
    elif budget is not None and held:
        words = text("rollouts.too_much", held=held, share=budget.share, left=max(limit - held, 0))
        is_awake = held >= budget.weights
        if (shares and shares.highest) or (is_awake and failure.step_needs - held <= limit):
            yield Clue("rollout-engine", PROOF, words)
        elif held >= LARGE * limit:
            yield Clue("rollout-engine", FAIR, words)


def _why_it_failed(budget: EngineBudget, failure: Failure, limit: int) -> Text:
    assert failure.tensor is not None
    if budget.missing > 0 and failure.tensor.module == CACHE:
        return text(
            "rollouts.starved",
            share=budget.share,
            cache=max(budget.kv_cache - budget.compiling, 0),
            needed=budget.least_kv_cache,
            length=budget.max_model_len,
        )
    free = max(limit - failure.moment.reserved, 0)
    kind = "not_free" if failure.tensor.module == FREE_CHECK else "no_room"
    part = text(f"rollouts.{failure.tensor.module}")
    return text(
        f"rollouts.{kind}", share=budget.share, size=failure.requested, free=free, part=part
    )
