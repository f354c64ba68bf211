"""Clues in the request that failed: its size, its frame and its shape."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from oomcast.common.messages.text import text
from oomcast.frontend.diagnosis.causes import FAINT, FAIR, STRONG, WEAK, Clue
from oomcast.frontend.explain.clues.clue import clue
from oomcast.frontend.explain.parse.failures import HUGE, LARGE, SMALL, Case
from oomcast.frontend.explain.shapes import Shape, weight_sized


def tensor(case: Case, shapes: Sequence[Shape]) -> Iterator[Clue]:
    """The last frame names the last request, which is the cause only if it is a large one."""
    (kind, frame), size = case.tensor, case.size("requested")
    if kind and size:
        # The loss holds about three copies of the logits, so a smaller one counts for as much.
        share = case.share * (1.5 if kind == "logits" else 1)
        weight = STRONG if share >= 2 * LARGE else FAIR + WEAK if share >= LARGE else WEAK
        if case.settled:  # it fitted in the earlier steps, so it is at most half of the answer
            weight = min(weight, FAIR)
        yield clue(kind, weight if share >= SMALL / 2 else FAINT, f"{kind}_frame", frame, size=size)
    elif kind and case.message.kind in ("driver", "mention"):
        yield clue(kind, WEAK, "last_frame", frame)
    for shape in {shape.kind: shape for shape in reversed(shapes)}.values():
        if shape.kind in ("logits", "attention") and case.share >= SMALL:
            weight = WEAK + FAINT if shape.exact and not case.settled else FAINT
            yield Clue(shape.kind, weight, text("clues.shaped", shape=shape.text))
            if shape.kind == "attention" and case.job.eager and kind is None:
                yield clue("attention", WEAK, "eager", None)


def guesses(case: Case) -> Iterator[Clue]:
    """With little else to go on: what kinds of failure ask for this much."""
    size, phase = case.size("requested"), case.phase[0]
    if not size:
        return
    values = {"size": size, "share": case.share}
    early = not case.settled and case.progress.done != 0 and phase is None
    if case.share < LARGE:
        weight = (
            WEAK if case.settled else FAIR if phase or case.progress.done == 0 else WEAK + FAINT
        )
        yield clue("activations", weight, "small_request", case.phase[1], size=size)
        if not case.settled:
            yield from _resident(case, early)
        return
    if case.tensor[0] is None:
        framed = phase == "forward" and any(frame.source for frame in case.frames[-2:])
        yield clue("activations", FAIR if framed else WEAK, "large_request", None, **values)
        if not framed:
            yield clue("logits", WEAK + (phase == "backward"), "logits_sized", None, **values)
        yield clue("attention", WEAK + (case.share >= HUGE), "attention_sized", None, **values)
    else:
        yield clue("activations", FAINT, "maybe_activations", None)
    if not case.settled and case.progress.done != 0:
        yield clue("long-batch", WEAK if case.share >= HUGE else FAINT, "step_unknown", None)


def _resident(case: Case, early: bool) -> Iterator[Clue]:
    idle = case.reserved - case.size("allocated")
    if early and "reserved" in case.message.sizes and idle < 0.002 * case.limit:
        yield clue("weights", WEAK, "no_cache", None, idle=idle)
    if case.phase[0] != "forward" and weight_sized(case):
        yield clue("optimizer", FAINT + WEAK * (case.phase[0] == "backward"), "weight_sized", None)
        if early:
            yield clue("weights", WEAK, "weight_sized", None)
    if frame := case.marked("gathering"):
        yield clue("weights", FAINT, "gathering", frame)
    yield clue("weights", FAINT, "maybe_weights", None)
    if not case.job.adapters:
        yield clue("optimizer", FAINT, "maybe_optimizer", None)
