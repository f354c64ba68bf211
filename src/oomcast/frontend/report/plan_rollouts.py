"""Words a forecast's rollouts and its rollout engine, for the terminal, JSON and HTML reports."""

from __future__ import annotations

from oomcast.common.messages.text import Text, text
from oomcast.common.terms import ROLLOUT_PHASES
from oomcast.frontend.plan.rollouts import Engine, Rollout, longest_rollout
from oomcast.frontend.plan.verdict import Result

_UPDATE = ("forward", "backward", "optimizer")


def shape(rollout: Rollout) -> Text:
    return text("rollouts.shape", **rollout._asdict())


def phase_peaks(result: Result) -> dict[str, int]:
    """Return the most that each phase of a step allocates, with the update's three as one."""
    peaks = result.fullest.phase_peaks if result.fullest else {}
    update = max((peaks.get(phase, 0) for phase in _UPDATE), default=0)
    found = {phase: peaks.get(phase, 0) for phase in ROLLOUT_PHASES} | {"update": update}
    return {phase: size for phase, size in found.items() if size}


def sections(result: Result) -> dict[str, list[Text]]:
    """Return what there is to say, by the label of its section."""
    found = {"rollout": _rollout_sentences(result), "engine": _engine_sentences(result)}
    return {label: sentences for label, sentences in found.items() if sentences}


def _rollout_sentences(result: Result) -> list[Text]:
    found = []
    if rollout := longest_rollout(result):
        found.append(text("rollouts.longest", shape=shape(rollout)))
    peaks = phase_peaks(result).items()
    if parts := [text("html.part", part=text(f"plan.phase_{name}"), size=n) for name, n in peaks]:
        found.append(text("rollouts.phases", parts=parts))
    return found


def _engine_sentences(result: Result) -> list[Text]:
    engine = Engine.of(result)
    if engine is None:
        return []
    budget, shares = engine.budget, engine.shares
    sizes = vars(budget) | {"kv_cache": max(budget.kv_cache, 0)}
    found = [text("rollouts.budget", **sizes)]
    if budget.missing <= 0:
        count = engine.sequences_at(budget.share)
        found.append(text("rollouts.holds", count=count, length=engine.sequence))
    if budget.sleeps:
        found.append(text("rollouts.sleeps"))
    if shares is None:
        return found
    if shares.highest is None or (best := engine.recommended) is None:
        kind = "no_share" if shares.lowest < 1 else "too_large"
        return [*found, text(f"rollouts.{kind}", lowest=shares.lowest)]
    least, most, at_best = map(engine.sequences_at, (shares.lowest, shares.highest, best))
    return [
        *found,
        text("rollouts.range", **vars(shares), least=least, most=most),
        text("rollouts.recommended", share=best, count=at_best),
    ]


def rollout_json(result: Result) -> dict[str, object] | None:
    rollout, peaks = longest_rollout(result), phase_peaks(result)
    if rollout is None and not peaks:
        return None
    return (rollout._asdict() if rollout else dict.fromkeys(Rollout._fields)) | {"phases": peaks}


def engine_json(result: Result) -> dict[str, object] | None:
    engine = Engine.of(result)
    if engine is None:
        return None
    budget, shares = engine.budget, engine.shares
    works = shares if shares and shares.highest else None
    return vars(budget) | {
        "starts": budget.missing <= 0,
        "sequence_length": engine.sequence,
        "sequences": engine.sequences_at(budget.share),
        "share_range": works and [works.lowest, works.highest],
        "recommended_share": engine.recommended,
    }
