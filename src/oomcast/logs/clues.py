"""What frames, progress and the size of the request suggest, beyond what the figures prove."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from oomcast.catalog.text import Text, text
from oomcast.diagnosis.causes import FAINT, FAIR, STRONG, WEAK, Clue
from oomcast.logs import figures
from oomcast.logs.cases import MIB, OVERHEAD, Case
from oomcast.logs.frames import Frame
from oomcast.logs.lines import Line
from oomcast.logs.shapes import Shape, weight_sized

SMALL, LARGE, HUGE = 0.02, 0.04, 0.25  # a request, as a part of the room
ABSURD = 2**41  # more than any card or common host has

# What a failure with no figures suggests, by its kind in formats.FORMATS.
WITHOUT_FIGURES: dict[str, dict[str, int]] = {
    "absurd": {"not-oom": 4 * STRONG},
    "assertion": {"not-oom": 4 * STRONG},
    "illegal": {"not-oom": 4 * STRONG},
    "kernel_limit": {"not-oom": 4 * STRONG},
    "shared_memory": {"host-memory": 2 * STRONG},
    "host": {"host-memory": 4 * STRONG},
    "oom_killer": {"host-memory": 4 * STRONG},
    "killed": {"host-memory": STRONG - 1},
    "timeout": {"not-oom": FAIR},
    "signal": {"not-oom": FAIR},
    "exception": {"not-oom": STRONG - 1},
    "library_fault": {"not-oom": FAIR, "activations": WEAK},
    "workspace": {"activations": WEAK + 1, "not-oom": WEAK, "other-process": WEAK},
    "library": {"activations": WEAK + 1, "other-process": WEAK, "not-oom": WEAK},
    "driver": {"other-process": WEAK + 1, "weights": WEAK, "activations": WEAK},
    "nccl": {"activations": WEAK, "other-process": WEAK, "placement": FAINT},
    "mention": {"activations": WEAK, "weights": FAINT, "optimizer": FAINT},
}


def _clue(cause: str, weight: int, name: str, where: Line | Frame | None, **values: Any) -> Clue:
    words: Text = text(f"clues.{name}", **values)
    if source := where and where.quote():
        words = text("causes.sourced", finding=words, source=source)
    return Clue(cause, weight, words)


def gpu_failed(case: Case) -> bool:
    """False where no allocation on a card failed, so that its frames and figures are no guide."""
    absurd = case.size("requested") >= ABSURD or case.message.kind == "absurd"
    return case.message.backend not in (None, "cpu") and not absurd


def clues_of(case: Case, shapes: Sequence[Shape]) -> Iterator[Clue]:
    yield from _wording(case)
    if gpu_failed(case):
        yield from _sharing(case)
        yield from _several_cards(case)
        yield from _activity(case)
        yield from _late(case)
        if case.phase[0] in ("forward", "backward", "evaluation", None):
            yield from _tensor(case, shapes)
            yield from _request(case)
        elif case.phase[0] == "setup" and case.size("allocated"):
            yield from _loading(case)


def _wording(case: Case) -> Iterator[Clue]:
    message, requested = case.message, case.size("requested")
    for cause, weight in WITHOUT_FIGURES.get(message.kind, {}).items():
        name = message.kind if weight == max(WITHOUT_FIGURES[message.kind].values()) else f"maybe_{cause}"  # fmt: skip
        yield _clue(cause, weight, name, message.line if name == message.kind else None)
    if requested >= ABSURD:
        yield _clue("not-oom", STRONG - 1, "enormous", None, size=requested)
        if case.tensor[0] == "attention":
            yield _clue("attention", STRONG, "attention_frame", case.tensor[1], size=requested)
    if message.backend == "cpu" and requested:
        weight = FAIR if requested >= ABSURD else 4 * STRONG
        yield _clue("host-memory", weight, "cpu_allocator", message.line, size=requested)
    if message.kind == "driver":
        if frame := case.marked("pinning"):
            yield _clue("host-memory", 2 * STRONG, "pinning", frame)
        elif frame := case.marked("context"):
            yield _clue("other-process", FAIR, "no_context", frame)
            yield _clue("placement", WEAK + FAINT, "maybe_placement", None)


def _sharing(case: Case) -> Iterator[Clue]:
    message, others = case.message, figures.elsewhere(case)
    crowded = others > 0.15 * case.size("capacity")
    strays = [s.message for s in case.sightings if s.message.line.rank and s.message.device == 0]
    if pids := figures.siblings(case):
        yield _clue("placement", 2 * STRONG - 1, "siblings", None, pids=pids[:8], size=others)
        yield _clue("other-process", STRONG + FAIR, "strangers", None, size=others)
    elif crowded and strays and (strays[0].line.rank or 0) % 8:
        yield _clue("placement", 4 * STRONG, "stray_rank", None, rank=strays[0].line.rank)
    elif crowded and case.job.ranks > 1:
        yield _clue("placement", FAIR, "maybe_placement", None)
    elif others and len(contexts := [s for _, s in message.processes if 0 < s < OVERHEAD]) > 1:
        yield _clue("placement", WEAK, "contexts", None, count=len(contexts), size=sum(contexts))
    if case.size("driver") > 0.4 * case.size("capacity"):
        yield _clue("other-process", FAIR + WEAK, "mps_other", None, size=case.size("driver"))
    if not case.capped and case.size("free") > case.size("requested") + 256 * MIB:
        yield _clue("other-process", WEAK, "was_free", None, free=case.size("free"))
        yield _clue("host-memory", WEAK, "page_file", None)
    if "free" not in message.sizes and case.size("allocated") and not case.size("driver"):
        unseen = case.size("capacity") - case.reserved - case.size("requested")
        if unseen > 0.2 * case.size("capacity") and not case.capped:
            yield _clue("other-process", WEAK, "unaccounted", None, size=unseen)


def _several_cards(case: Case) -> Iterator[Clue]:
    replica = case.marked("replica")
    piling = case.marked("piling")
    in_piling = piling is not None and any(frame is piling for frame in case.frames[-3:])
    if in_piling and not any("parallel/distributed.py" in frame.path for frame in case.frames):
        yield _clue("data-parallel", 2 * STRONG, "piling", piling)
    elif replica or any("in replica " in line.text for line in case.message.lead):
        yield _clue("data-parallel", FAINT if case.message.device else WEAK, "replica", replica)
    if (hook := case.marked("device_map")) and case.job.ranks < 2 and case.message.device:
        yield _clue("placement", FAINT, "device_map", hook)


def _activity(case: Case) -> Iterator[Clue]:
    """What the job was doing, where the frames do not say or say only part."""
    progress, phase = case.progress, case.phase[0]
    in_step = phase in ("backward", "optimizer") or any(f.function == "training_step" for f in case.frames)  # fmt: skip
    if phase is None and (frame := case.marked("unpickling")):
        yield _clue("checkpoint", STRONG - 1, "unpickling", frame)
        yield _clue("weights", FAIR, "maybe_weights", None)
    if frame := case.marked("collecting"):
        yield _clue("evaluation", STRONG, "collecting", frame)
    if phase != "evaluation" and (frame := case.marked("generation")):
        yield _clue("evaluation", FAIR if case.marked("training") else WEAK, "generating", frame)
    if progress.doing in ("evaluation", "checkpoint") and not in_step and phase != "setup":
        if phase in (None, progress.doing) or progress.doing == "evaluation":
            yield _clue(progress.doing, STRONG, f"last_{progress.doing}", progress.doing_line)
    elif progress.doing == "loading" and phase in (None, "setup"):
        yield _clue("weights", STRONG, "last_loading", progress.doing_line)
    elif progress.doing == "evaluated":
        yield _clue("evaluation", FAIR, "after_evaluation", progress.doing_line)
        yield _clue("fragmentation", WEAK, "cache_reshaped", None)
    elif progress.doing == "resumed":
        yield _clue("checkpoint", FAIR + WEAK, "resumed", progress.doing_line)
    if phase is None and progress.done and progress.done > 1:
        for cause, name in (("evaluation", "eval_steps"), ("checkpoint", "save_steps")):
            every = case.job.number(name) or 0
            if progress.done == progress.total or (every > 4 and progress.done % every == 0):
                yield _clue(cause, FAIR + WEAK, f"due_{cause}", progress.line, step=progress.done)


def _late(case: Case) -> Iterator[Clue]:
    """Many good steps prove that the model, the optimizer and a typical batch all fit."""
    progress, growth = case.progress, case.growth
    if repeats := case.repeated_at:
        steps, places = (
            [p.done for p in repeats[:4]],
            [p.line.place() for p in repeats[:4] if p.line],
        )
        yield _clue("long-batch", 2 * STRONG, "identical", None, steps=steps, places=places)
        return
    if growth and growth.high_water:
        ends = {"first": growth.sizes[0], "last": growth.sizes[-1], "count": len(growth.sizes)}
        yield _clue("leak", STRONG - 1, "high_water", growth.last, **ends)
    if case.phase[0] not in ("forward", "backward", None):
        return
    if case.settled:
        name = "late_large" if case.share >= SMALL else "late_small"
        weight = FAIR + WEAK if case.share >= SMALL else FAIR + FAINT
        yield _clue("long-batch", weight, name, progress.line, done=progress.done)
        if growth is None and case.size("allocated") >= 0.7 * case.limit:
            yield _clue("leak", WEAK, "no_readings", None)
    elif progress.done == 1:
        yield _clue("optimizer", FAIR, "second_step", progress.line)


def _tensor(case: Case, shapes: Sequence[Shape]) -> Iterator[Clue]:
    """The last frame names the last request, which is the cause only if it is a large one."""
    (kind, frame), size = case.tensor, case.size("requested")
    if kind and size:
        # The loss holds about three copies of the logits, so a smaller one counts for as much.
        share = case.share * (1.5 if kind == "logits" else 1)
        weight = STRONG if share >= 2 * LARGE else FAIR + WEAK if share >= LARGE else WEAK
        yield _clue(
            kind, weight if share >= SMALL / 2 else FAINT, f"{kind}_frame", frame, size=size
        )
    for shape in shapes:
        if shape.kind in ("logits", "attention") and case.share >= SMALL:
            weight = WEAK + FAINT if shape.exact else FAINT
            yield Clue(shape.kind, weight, text("clues.shaped", shape=shape.text))


def _request(case: Case) -> Iterator[Clue]:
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
        yield _clue("activations", weight, "small_request", case.phase[1], size=size)
        if not case.settled:
            yield from _resident(case, early)
        return
    if case.tensor[0] is None:
        framed = phase == "forward" and any(frame.source for frame in case.frames[-2:])
        yield _clue("activations", FAIR if framed else WEAK, "large_request", None, **values)
        if not framed:
            yield _clue("logits", WEAK + (phase == "backward"), "logits_sized", None, **values)
        yield _clue("attention", WEAK + (case.share >= HUGE), "attention_sized", None, **values)
    else:
        yield _clue("activations", FAINT, "maybe_activations", None)
    if not case.settled and case.progress.done != 0:
        yield _clue("long-batch", WEAK if case.share >= HUGE else FAINT, "step_unknown", None)


def _resident(case: Case, early: bool) -> Iterator[Clue]:
    idle = case.reserved - case.size("allocated")
    if early and "reserved" in case.message.sizes and idle < 0.002 * case.limit:
        yield _clue("weights", WEAK, "no_cache", None, idle=idle)
    if case.phase[0] != "forward" and weight_sized(case):
        yield _clue("optimizer", FAINT + WEAK * (case.phase[0] == "backward"), "weight_sized", None)
        if early:
            yield _clue("weights", FAINT, "weight_sized", None)
    if frame := case.marked("gathering"):
        yield _clue("weights", FAINT, "gathering", frame)
    yield _clue("weights", FAINT, "maybe_weights", None)
    if not case.job.adapters:
        yield _clue("optimizer", FAINT, "maybe_optimizer", None)


def _loading(case: Case) -> Iterator[Clue]:
    if case.job.ranks > 1 and not case.marked("building_state"):
        yield _clue("placement", FAINT, "whole_copy", None)
