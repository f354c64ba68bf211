"""Things that the person probably does not know about their own job."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from oomcast.catalog.text import Text, text
from oomcast.diagnosis.causes import Cause
from oomcast.logs.cases import Case
from oomcast.logs.clues import gpu_failed
from oomcast.logs.lines import Line
from oomcast.logs.shapes import SMALLEST, Shape

_GROWTH_WORDS = ("keeps growing", "keeps increasing", "keeps rising", "gradually", "memory leak", "不断增", "不断上", "持续增", "一直增", "逐渐增", "越来越", "涨", "泄露", "泄漏")  # fmt: skip
_DEFAULTS_OFF = ("plain", "trainer")  # the other frameworks choose a precision or checkpointing


def notes_of(
    case: Case, causes: Sequence[Cause], shapes: Sequence[Shape], lines: Sequence[Line]
) -> list[Text]:
    if not gpu_failed(case):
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


def implicit_device_map(case: Case) -> bool:
    job = case.job
    return job.framework == "ms-swift" and job.visible > 1 and job.ranks < 2


def _settings(case: Case) -> Iterator[Text]:
    job = case.job
    if job.spelled_out and job.framework in _DEFAULTS_OFF:
        if not (job.on("bf16") or job.on("fp16") or job.get("dtype")):
            yield text(
                "notes.no_precision_deepspeed" if job.on("deepspeed") else "notes.no_precision"
            )
        if not job.on("checkpointing"):
            yield text("notes.no_checkpointing")
    if implicit_device_map(case) and (visible := job.get("visible")):
        yield text("notes.device_map", count=job.visible, source=visible.line.place())
    if case.marked("piling") or case.marked("replica"):
        yield text("notes.data_parallel")
    torch = job.versions.get("torch")
    flash = "fa2" in job.word("attention") or "flash" in job.word("attention")
    if (
        torch
        and torch < (2, 1, 1)
        and "transformers" in job.versions
        and not (flash or case.marked("piling"))
    ):
        yield text("notes.eager", version=".".join(map(str, torch)))


def _lengths(case: Case, shapes: Sequence[Shape]) -> Iterator[Text]:
    allowed = case.job.max_length
    lengths = [shape.length for shape in shapes]
    if allowed and lengths and min(lengths) > allowed:
        yield text("notes.over_length", allowed=allowed)
    elif allowed and case.tensor[0] and lengths and 0 < lengths[0] < 0.9 * allowed:
        yield text("notes.longer_to_come", length=lengths[0], allowed=allowed)


def _growth(case: Case, causes: Sequence[Cause], lines: Sequence[Line]) -> Iterator[Text]:
    if causes[0].id == "leak":
        return
    speaker = case.message.line.speaker
    own = (line.text.lower() for line in lines[:2000] if line.speaker == speaker)
    if any(word in words for words in own for word in _GROWTH_WORDS):
        yield text("notes.high_water")
