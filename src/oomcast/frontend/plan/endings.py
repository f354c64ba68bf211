"""Says why a job's forecast is incomplete: it crashed, was cut off, or never trained on the GPU."""

from __future__ import annotations

import dataclasses

from oomcast.common.capture.file import Capture
from oomcast.common.capture.job import Crash, Ended, Work
from oomcast.common.capture.memory import Coverage
from oomcast.common.messages.text import Text, text
from oomcast.frontend.plan import notebook

MAX_MESSAGE = 400  # characters of an exception's message


def crash_of(capture: Capture) -> Crash | None:
    """Return the exception that ended the job.

    That is the first one, since a launcher adds its own when a rank dies. It may also be one that
    the script printed itself, before it exited with an error.
    """
    if crashes := capture.all(Crash):
        first = crashes[0]
        doubt = None if first.ours else first.doubt or _doubt(first, capture)
        return dataclasses.replace(first, doubt=doubt)
    work, ended = capture.last(Work), capture.last(Ended)
    return work.caught if work and ended and ended.exit_code > 0 else None


def _doubt(crash: Crash, capture: Capture) -> Text | None:
    """Return the reason why the job may not raise this exception where it really runs."""
    noted = {note.text.id for note in capture.notes("assumption")}
    if crash.type in ("ImportError", "ModuleNotFoundError") and "stacks.from_file" in noted:
        return text("stacks.doubt_package")
    if noted & {"stacks.torch", "stacks.python", "stacks.changed"}:
        return text("stacks.doubt_version")
    return notebook.doubt(crash, capture)


def is_a_bug(crash: Crash) -> bool:
    """Say whether a real run with enough memory would raise this exception, at a known line."""
    excused = crash.ours or crash.doubt or crash.type.endswith("OutOfMemoryError")
    return bool(crash.site) and not excused


def is_same_bug(crash: Crash | None, known: Crash | None) -> bool:
    """Say whether two forecasts of one job ended with the same bug of the script's own."""
    if crash is None or known is None or not (is_a_bug(crash) and is_a_bug(known)):
        return False
    return (crash.type, crash.site, _message(crash)) == (known.type, known.site, _message(known))


def describe(crash: Crash) -> list[Text]:
    """Name an exception, and say whose fault it is."""
    whose = "plan.crash_ours" if crash.ours else "plan.crash_theirs"
    return [text(whose, type=crash.type, message=_message(crash)), *filter(None, [crash.doubt])]


def _message(crash: Crash) -> str:
    message = crash.message
    if holds_a_traceback(crash):
        message = message.rpartition(f"\n{crash.type}: ")[2]
    return " ".join(message.split())[:MAX_MESSAGE]


def holds_a_traceback(crash: Crash) -> bool:
    """Say whether an exception's message is the traceback of another process, such as a worker."""
    return "Traceback (most recent call last)" in crash.message


def why_incomplete(capture: Capture) -> list[Text]:
    """Return the reasons why the forecast does not cover the whole job, if there are any."""
    ended, coverage = capture.last(Ended), capture.last(Coverage) or Coverage()
    if crash := crash_of(capture):
        return describe(crash)
    if ended is not None and ended.exit_code != 0:
        return [text("plan.exit_code", code=ended.exit_code)]
    if ended is None and not coverage.finished:
        return [text("plan.cut_off")]
    work = capture.last(Work)
    if work and work.caught:
        return _caught(work.caught, coverage)
    if work and _stayed_on_cpu(work, capture):
        return [text("plan.stayed_on_cpu")]
    if not any(usage.needed_allocated for usage in capture.usages()):
        return [text("plan.no_gpu_used")]
    if not coverage.finished or capture.damaged:
        return [text("plan.unfinished")]
    if work and not coverage.steps and not coverage.cut_short:
        if work.made_optimizer:
            return [text("plan.never_stepped")]
        if not work.computed_on_gpu:
            return [text("plan.never_ran")]
    return []


def _caught(crash: Crash, coverage: Coverage) -> list[Text]:
    ending = text("plan.caught", when=progress(coverage), site=crash.site or "?")
    return [ending, *describe(crash)]


def progress(coverage: Coverage) -> Text:
    """Say how far the job had got when it ended."""
    if not coverage.steps:
        return text("plan.before_steps")
    return text("plan.after_step", step=coverage.last_step)


def _stayed_on_cpu(work: Work, capture: Capture) -> bool:
    """Say whether all training was on the CPU. Offloading keeps weights there, and is not that."""
    setup = capture.setup()
    offloads = work.computed_on_gpu and (setup.offload or setup.parallelism.startswith("fsdp"))
    return work.trained_on_cpu and not work.trained_on_gpu and not offloads
