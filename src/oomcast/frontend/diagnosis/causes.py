"""Defines clues and causes, and adds up clues into a ranking of causes."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, get_args

from oomcast.common.messages.text import Text, text
from oomcast.common.terms import CauseId

# Among causes that are equally well supported, the earlier one comes first.
ORDER: tuple[CauseId, ...] = get_args(CauseId)
# The kinds of tensor that live only within a step. Each is also a cause.
TransientKind = Literal["activations", "attention", "logits"]
TRANSIENT: tuple[TransientKind, ...] = get_args(TransientKind)
Confidence = Literal["high", "medium", "low"]

# What a clue is worth. Only a measurement is PROOF: clues from a log never add up to it.
PROOF, STRONG, FAIR, WEAK, FAINT = 100, 8, 4, 2, 1


@dataclass
class Clue:
    """One observation that speaks for a cause, and how much it counts."""

    cause: CauseId
    weight: int
    text: Text


@dataclass
class Cause:
    """A cause of a failure, with how sure we are and the sentences that support it."""

    id: CauseId
    confidence: Confidence
    evidence: list[Text] = field(default_factory=list)


def title(cause: CauseId) -> Text:
    return text(f"causes.{cause}")


def cause_tag(cause: CauseId) -> str:
    """Name a cause in the same way in every language. `run` prints it, and `explain` reads it."""
    return f"[cause: {cause}]"


def rank(clues: Iterable[Clue]) -> list[Cause]:
    """Rank the proven causes first, in `ORDER`, and then the others by their clues' weight."""
    by_cause: dict[CauseId, list[Clue]] = {}
    for clue in sorted(clues, key=lambda clue: -clue.weight):
        by_cause.setdefault(clue.cause, []).append(clue)
    scores = {id: min(PROOF, sum(clue.weight for clue in held)) for id, held in by_cause.items()}
    ranked = sorted(scores, key=lambda id: (-scores[id], ORDER.index(id)))
    causes: list[Cause] = []
    for id in ranked:
        rival = max((score for other, score in scores.items() if other != id), default=0)
        confidence = _confidence(scores[id], by_cause[id][0].weight, rival)
        if causes and causes[-1].confidence == "low":
            confidence = "low"
        causes.append(Cause(id, confidence, [clue.text for clue in by_cause[id]]))
    return causes


def _confidence(score: int, best_clue: int, rival: int) -> Confidence:
    """Grade a cause. "high" needs a proof, or a strong clue and no close rival.

    Many small hints are not enough.
    """
    if score == PROOF or (best_clue >= STRONG and score >= rival + FAIR):
        return "high"
    return "medium" if score >= FAIR and (score > rival or best_clue >= FAIR) else "low"
