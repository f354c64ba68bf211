"""Clues in who shares the card, and how the job uses several."""

from __future__ import annotations

from collections.abc import Iterator

from oomcast.frontend.diagnosis.causes import FAINT, FAIR, STRONG, WEAK, Clue
from oomcast.frontend.explain import evidence
from oomcast.frontend.explain.clues.clue import clue
from oomcast.frontend.explain.parse.failures import MIB, OVERHEAD, Case


def sharing(case: Case) -> Iterator[Clue]:
    message, others = case.message, evidence.elsewhere(case)
    crowded = others > 0.15 * case.size("capacity")
    strays = [s.message for s in case.sightings if s.message.line.rank and s.message.device == 0]
    if pids := evidence.siblings(case):
        yield clue("placement", 2 * STRONG - 1, "siblings", None, pids=pids[:8], size=others)
        yield clue("other-process", STRONG + FAIR, "strangers", None, size=others)
    elif crowded and strays and (strays[0].line.rank or 0) % 8:
        yield clue("placement", 4 * STRONG, "stray_rank", None, rank=strays[0].line.rank)
    elif crowded and (case.job.ranks > 1 or message.device or len(message.processes) > 2):
        yield clue("placement", FAIR, "maybe_placement", None)
    elif others and len(contexts := [s for _, s in message.processes if 0 < s < OVERHEAD]) > 1:
        yield clue("placement", WEAK, "contexts", None, count=len(contexts), size=sum(contexts))
    if case.size("driver") > 0.4 * case.size("capacity"):
        yield clue("other-process", FAIR + WEAK, "mps_other", None, size=case.size("driver"))
    if not case.capped and case.size("free") > case.size("requested") + 256 * MIB:
        yield clue("other-process", WEAK, "was_free", None, free=case.size("free"))
        yield clue("host-memory", WEAK, "page_file", None)
    if "free" not in message.sizes and case.size("allocated") and not case.size("driver"):
        unseen = case.size("capacity") - case.reserved - case.size("requested")
        if unseen > 0.2 * case.size("capacity") and not case.capped:
            yield clue("other-process", WEAK, "unaccounted", None, size=unseen)


def several_cards(case: Case) -> Iterator[Clue]:
    replica = case.marked("replica")
    piling = case.marked("piling")
    in_piling = piling is not None and any(frame is piling for frame in case.frames[-3:])
    if in_piling and not any("parallel/distributed.py" in frame.path for frame in case.frames):
        yield clue("data-parallel", 2 * STRONG, "piling", piling)
    elif replica or any("in replica " in line.text for line in case.message.lead):
        yield clue("data-parallel", FAINT if case.message.device else WEAK, "replica", replica)
    elif _wrapped_by_trainer(case) and (visible := case.job.get("visible")):
        weight = FAIR + FAINT if case.message.device == 0 else FAINT
        yield clue("data-parallel", weight, "no_launcher", visible.line, count=case.job.visible)
    if (hook := case.marked("device_map")) and case.job.ranks < 2 and case.message.device:
        yield clue("placement", FAINT, "device_map", hook)


def _wrapped_by_trainer(case: Case) -> bool:
    job = case.job
    spread = job.on("device_map") or case.marked("device_map") or job.on("deepspeed")
    trainer = job.framework in ("trainer", "trl")
    return trainer and job.one_process and not spread and case.phase[0] != "setup"
