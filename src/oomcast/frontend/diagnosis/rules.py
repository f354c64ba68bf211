"""The rules that define each cause, as arithmetic on `Evidence`.

A rule gives no clue when a figure that it needs is unknown.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from oomcast.common.messages.text import Text, text
from oomcast.common.terms import CauseId
from oomcast.frontend.diagnosis.causes import (
    FAIR,
    PROOF,
    STRONG,
    TRANSIENT,
    WEAK,
    Cause,
    Clue,
    rank,
)
from oomcast.frontend.diagnosis.evidence import Evidence

LONG = 1.5  # a long batch is at least this many times the median one
MATERIAL = 0.02  # of the limit: a leak that has taken less did not cause the failure
LARGE = 0.2  # of the limit: a part this large is worth naming even when it is not the largest


def diagnose(evidence: Evidence, clues: Iterable[Clue] = ()) -> list[Cause]:
    """Rank the causes that the figures show, together with `clues` read from a log's text."""
    return rank([*(clue for rule in RULES for clue in rule(evidence)), *clues])


def _clue(
    facts: Evidence, cause: CauseId, words: Text, source: str, estimate: int = STRONG
) -> Clue:
    """Make a clue that is a proof if the figures were measured, and is worth `estimate` if not.

    `source` names the field of `facts` that it rests on, so that the log's line can be quoted.
    """
    if source in facts.sources:
        words = text("causes.sourced", finding=words, source=facts.sources[source])
    return Clue(cause, PROOF if facts.measured else estimate, words)


def _other_process(facts: Evidence) -> Iterator[Clue]:
    share = facts.elsewhere / (facts.elsewhere + facts.limit or 1)
    if share >= LARGE / 2:
        words = text("causes.elsewhere", size=facts.elsewhere, share=share, limit=facts.limit)
        estimate = 3 * STRONG if share >= 2 * LARGE else STRONG if share >= LARGE else WEAK
        yield _clue(facts, "other-process", words, "elsewhere", estimate)


def _weights(facts: Evidence) -> Iterator[Clue]:
    if facts.weights > facts.limit > 0:
        sharded = facts.parallelism in ("zero3", "fsdp1", "fsdp2") and facts.phase != "setup"
        message = "causes.weights_gathered" if sharded else "causes.weights_over"
        words = text(message, weights=facts.weights, limit=facts.limit)
        yield _clue(facts, "weights", words, "weights", FAIR)
    if facts.phase == "setup" and not facts.building_state:
        yield _clue(facts, "weights", text("causes.while_loading"), "phase")


def _optimizer(facts: Evidence) -> Iterator[Clue]:
    if facts.state and facts.resident > facts.limit > 0:
        words = text(
            "causes.state_over", weights=facts.weights, state=facts.state, limit=facts.limit
        )
        yield _clue(facts, "optimizer", words, "state", FAIR + WEAK)
    if facts.phase == "setup" and facts.building_state:
        yield _clue(facts, "optimizer", text("causes.while_building_state"), "phase")
    if facts.phase == "optimizer" and not (_leaked(facts) or _would_fit(facts)):
        yield _clue(facts, "optimizer", text("causes.in_optimizer"), "phase")


def _leaked(facts: Evidence) -> int:
    """Return the bytes leaked by the failing step, or 0 if they are too few to matter."""
    total = facts.growth * max((facts.step or 1) - 1, 0)
    return total if total >= MATERIAL * facts.limit else 0


def _leak(facts: Evidence) -> Iterator[Clue]:
    if total := _leaked(facts):
        words = text("causes.growth", growth=facts.growth, total=total, step=facts.step)
        yield _clue(facts, "leak", words, "growth", 2 * STRONG)
        if facts.growing:
            yield Clue("leak", WEAK, text("causes.growing", where=facts.growing))


def _outside_training(facts: Evidence) -> Iterator[Clue]:
    if facts.phase in ("evaluation", "checkpoint"):
        yield _clue(facts, facts.phase, text(f"causes.in_{facts.phase}"), "phase", 2 * STRONG)


def _long_batch(facts: Evidence) -> Iterator[Clue]:
    if facts.phase in ("setup", "evaluation", "checkpoint") or facts.typical_needs > facts.limit:
        return
    if facts.length >= LONG * facts.typical_length > 0:
        words = text("causes.longer", length=facts.length, typical=facts.typical_length)
        yield _clue(facts, "long-batch", words, "length")
    elif facts.length == facts.typical_length and facts.typical_needs > facts.resident:
        # Images and audio have no length in tokens, so what the step holds stands in for it.
        transient = facts.step_needs - facts.resident - _leaked(facts)
        if transient >= LONG * (facts.typical_needs - facts.resident) and not _leaked(facts):
            words = text("causes.larger", needs=facts.step_needs, typical=facts.typical_needs)
            yield _clue(facts, "long-batch", words, "step_needs")


def _would_fit(facts: Evidence) -> bool:
    """Whether all the tensors of the failing step would fit, had there been no fragmentation."""
    return 0 < facts.step_needs <= facts.limit


def _fragmentation(facts: Evidence) -> Iterator[Clue]:
    idle = facts.reserved - facts.allocated
    if _would_fit(facts):
        words = text("causes.would_fit", needs=facts.step_needs, limit=facts.limit, idle=idle)
        yield _clue(facts, "fragmentation", words, "step_needs")
    elif not facts.step_needs and facts.requested and facts.allocated:
        # The rest of the step is unknown, so all that shows is that this one request had room.
        room = facts.limit - facts.allocated - facts.requested
        share = idle / (facts.limit or 1)
        if room > 0 and share >= LARGE / 2:
            words = text("causes.in_pieces", idle=idle, share=share, requested=facts.requested)
            ample = room >= LARGE * facts.limit and idle >= 2 * facts.requested
            weight = STRONG - 1 if ample else FAIR + 1 if share >= 1.5 * LARGE else WEAK + 1
            yield Clue("fragmentation", weight, words)


def _transient(facts: Evidence) -> Iterator[Clue]:
    sizes = {kind: facts.transient[kind] for kind in TRANSIENT if facts.transient.get(kind)}
    for place, kind in enumerate(sorted(sizes, key=lambda kind: -sizes[kind])):
        large = sizes[kind] >= LARGE * facts.limit
        words = text("causes.part", part=text(f"causes.part_{kind}"), size=sizes[kind])
        if place == 0 and (large or facts.resident <= facts.limit):
            yield _clue(facts, kind, text("causes.largest", finding=words), "transient")
        elif large:
            yield Clue(kind, FAIR, words)


def _uneven_gpus(facts: Evidence) -> Iterator[Clue]:
    if not facts.other_gpus:
        return
    least, most = min(facts.other_gpus), max(facts.other_gpus)
    if facts.parallelism == "data-parallel" and most <= facts.limit:
        words = text("causes.piled_up", needs=facts.step_needs, others=most)
        yield _clue(facts, "data-parallel", words, "other_gpus")
    elif facts.parallelism == "device-map" and least <= (1 - 2 * LARGE) * facts.limit:
        words = text("causes.uneven", needs=facts.step_needs, others=least)
        yield _clue(facts, "placement", words, "other_gpus")


RULES = (
    _other_process,
    _weights,
    _optimizer,
    _leak,
    _outside_training,
    _long_batch,
    _fragmentation,
    _transient,
    _uneven_gpus,
)
