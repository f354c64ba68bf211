"""Things that the person probably does not know about their own job."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from oomcast.common.messages.text import Text, text
from oomcast.frontend.diagnosis.causes import Cause
from oomcast.frontend.explain.parse.failures import Case
from oomcast.frontend.explain.parse.lines import Line
from oomcast.frontend.explain.parse.prose import says_it_grows
from oomcast.frontend.explain.shapes import SMALLEST, Shape

_DEFAULTS_OFF = ("plain", "trainer")  # the other frameworks choose a precision or checkpointing


def notes_of(
    case: Case, causes: Sequence[Cause], shapes: Sequence[Shape], lines: Sequence[Line]
) -> list[Text]:
    if not case.on_gpu:
        return []
    return [
        *_message(case),
        *_settings(case),
        *_lengths(case, shapes),
        *_growth(case, causes, lines),
    ]


def _message(case: Case) -> Iterator[Text]:
    requested = case.size("requested")
    if case.message.sizes.keys() == {"requested"} and case.message.backend == "cuda":
        yield text("notes.cut_short")
    if requested in (SMALLEST, SMALLEST // 10):
        yield text("notes.standard_segment", size=requested)
    if case.capped and case.size("allowed") < case.size("capacity"):
        yield text("notes.capped", allowed=case.size("allowed"), capacity=case.size("capacity"))
    if case.size("allocated") > case.size("capacity") > 0:
        yield text("notes.spilled")


def _settings(case: Case) -> Iterator[Text]:
    job = case.job
    if job.spelled_out and job.framework in _DEFAULTS_OFF:
        if not (job.on("bf16") or job.on("fp16") or job.get("dtype")):
            yield text(
                "notes.no_precision_deepspeed" if job.on("deepspeed") else "notes.no_precision"
            )
        if not job.on("checkpointing"):
            yield text("notes.no_checkpointing")
    if job.framework == "ms-swift" and job.one_process and (visible := job.get("visible")):
        yield text("notes.device_map", count=job.visible, source=visible.line.place())
    if case.marked("piling") or case.marked("replica"):
        yield text("notes.data_parallel")


def _lengths(case: Case, shapes: Sequence[Shape]) -> Iterator[Text]:
    if shapes and case.model.name and not case.model.certain:
        yield text("notes.model_guessed", model=case.model.name)
    allowed = case.job.max_length
    lengths = [shape.length for shape in shapes]
    if allowed and lengths and min(lengths) > allowed:
        yield text("notes.over_length", allowed=allowed)
    elif allowed and case.tensor[0] and lengths and 0 < lengths[0] < 0.9 * allowed:
        yield text("notes.longer_to_come", length=lengths[0], allowed=allowed)


def _growth(case: Case, causes: Sequence[Cause], lines: Sequence[Line]) -> Iterator[Text]:
    if causes[0].id != "leak" and says_it_grows(lines, case.message.line.speaker):
        yield text("notes.high_water")
