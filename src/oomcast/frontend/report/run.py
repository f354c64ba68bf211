"""Reports on a real run: its events as they happen, and then a summary or JSON."""

from __future__ import annotations

import collections
import shlex
import signal
from collections.abc import Callable, Iterator
from typing import Any, TextIO

from oomcast.common.capture.file import Capture
from oomcast.common.capture.guard import Growth, GuardEvent, GuardTotals
from oomcast.common.capture.job import Ended, Started
from oomcast.common.capture.memory import Leak, Step
from oomcast.common.catalog.gpus import option_name
from oomcast.common.messages.text import Text, text
from oomcast.frontend.diagnosis import diagnose_run, title
from oomcast.frontend.diagnosis.causes import cause_tag
from oomcast.frontend.report.sizes import exact_size
from oomcast.frontend.report.terminal import clean

# The techniques that are counted by step. The allocator's setting holds for the whole run.
TECHNIQUES = ("chunked", "split", "cached", "fused", "recompute", "offload", "evaluation", "host")
_PER_RANK = ("redo", "skipped", "fault")  # the rest is said once, for all ranks
_MAX_ROWS = 8
_MAX_EVENTS = 100


class Follower:
    """Tells the user the guard's and the monitor's new events, each time that it is called."""

    def __init__(self, say: Callable[[Text], None]) -> None:
        self._say = say
        self._read = {GuardEvent: 0, Growth: 0}
        self._said: set[str] = set()

    def __call__(self, capture: Capture) -> None:
        for kind, start in self._read.items():
            records: list[Any] = capture.all(kind)
            self._read[kind] = len(records)
            for record in records[start:]:
                self._show(record)

    def _show(self, record: GuardEvent | Growth) -> None:
        rank = record.rank if isinstance(record, GuardEvent) else 0
        if record.kind == "stopped":  # the job's own error says it, and then the summary
            return
        if record.kind in _PER_RANK:
            self._say(text("run.rank", rank=rank, message=record.text) if rank else record.text)
        elif record.text.id not in self._said:
            self._said.add(record.text.id)
            self._say(record.text)


def exit_code(capture: Capture) -> int:
    ended = capture.last(Ended)
    return ended.exit_code if ended else 1


def ran_out(capture: Capture) -> bool:
    """Whether the job ended for lack of GPU memory."""
    stopped = any(event.out_of_memory for event in capture.events("stopped"))
    return exit_code(capture) != 0 and (stopped or capture.first_failure() is not None)


def counts(capture: Capture) -> dict[str, int]:
    """Count the guard's work over all ranks.

    A technique counts the most steps in which any rank used it. Other events are added up.
    """
    found: collections.Counter[str] = collections.Counter()
    for totals in {totals.rank: totals for totals in capture.all(GuardTotals)}.values():
        for name, count in totals.counts.items():
            found[name] = max(found[name], count) if name in TECHNIQUES else found[name] + count
    return dict(found)


def blamed_rows(capture: Capture) -> list[int]:
    """Return the dataset's rows in the micro-batch that failed, longest first."""
    named = [row for event in capture.events("stopped") for row in event.rows]
    failure = capture.first_failure()
    if named or failure is None or failure.moment.batch is None:
        return named
    in_batch = failure.moment.phase in ("forward", "backward", "evaluation")
    return failure.moment.batch.rows if in_batch else []


def summary(capture: Capture) -> list[Text]:
    """Say how the job ended and why, its peak memory, and what the guard did."""
    if capture.last(Ended) is None:
        return [text("report.unfinished", steps=capture.last_step())]
    guesses = [note.text for note in capture.notes("guess")]
    lines = _diagnosis(capture) if ran_out(capture) else _ending(capture)
    if usage := max(capture.usages(), key=lambda usage: usage.peak_allocated, default=None):
        sizes = {"allocated": usage.peak_allocated, "reserved": usage.peak_reserved}
        lines.append(text("run.peak", limit=usage.limit, **sizes))
        if usage.peak_reserved > usage.limit:
            lines.append(text("plan.whole_pages"))
    return [*lines, *_help_given(capture), *guesses[:1]]


def headline(capture: Capture) -> Text:
    return summary(capture)[0]


def sections(capture: Capture) -> Iterator[tuple[Text, list[Text]]]:
    """Yield the HTML page's sections: the summary after its headline, and then every event."""
    said = [growth.text for growth in capture.all(Growth)]
    said += [event.text for event in capture.all(GuardEvent)]
    once = list({str(message): message for message in said}.values())[:_MAX_EVENTS]
    for name, lines in (("summary", summary(capture)[1:]), ("events", once)):
        if lines:
            yield text(f"run.section_{name}"), lines


def print_summary(capture: Capture, language: str, file: TextIO | None = None) -> None:
    lines = [line.render(language) for line in summary(capture)]
    if found := next_step(capture):
        lines.append(f"{found[0].render(language)}\n  {found[1]}")
    print("\n".join(f"oomcast: {clean(line)}" for line in lines), file=file, flush=True)


def _ending(capture: Capture) -> list[Text]:
    """Say how a job ended that did not run out of memory."""
    code, steps = exit_code(capture), capture.last_step()
    if code == 0 and (not steps or capture.events("fault")):
        return [text("run.finished_unseen")]
    if code >= 0:
        return [text("run.failed" if code else "run.finished", code=code, steps=steps)]
    name = next((known.name for known in signal.Signals if known == -code), str(-code))
    hints = [text("run.killed")] if name == "SIGKILL" else []
    return [text("run.signalled", signal=name, steps=steps), *hints]


def _diagnosis(capture: Capture) -> list[Text]:
    failure, steps = capture.first_failure(), capture.last_step()
    if failure is None:
        return [text("run.oom", steps=steps), *(e.text for e in capture.events("stopped"))]
    phase = text(f"run.phase_{failure.moment.phase}")
    lines = [text("run.oom_at", steps=steps, gpu=failure.gpu, phase=phase, size=failure.requested)]
    for place, cause in enumerate(diagnose_run(capture)[:3]):
        named = text("run.tagged", title=title(cause.id), tag=cause_tag(cause.id))
        line = "run.also" if place else "run.cause"
        lines.append(text(line, title=named, evidence=cause.evidence[0]))
    lines += [growth.text for growth in capture.all(Growth) if growth.kind == "leak"][:1]
    if stops := capture.events("stopped"):
        lines.append(stops[0].text)
    elif (rows := blamed_rows(capture)) and failure.moment.batch:
        lines.append(text("run.blame", rows=rows[:_MAX_ROWS], length=failure.moment.batch.length))
    return [*lines, *(event.text for event in capture.events("saved")[:1])]


def _help_given(capture: Capture) -> list[Text]:
    """Say what the guard did for the job, or why it did nothing."""
    started, used, lines = capture.last(Started), counts(capture), []
    if not started or not started.guard or capture.events("aside"):
        return [event.text for event in capture.events("aside")[:1]]
    if not capture.all(GuardTotals):
        return [text("run.unguarded")] if capture.last_step() or ran_out(capture) else []
    names = [(text(f"guard.name_{name}"), used[name]) for name in TECHNIQUES if used.get(name)]
    if techniques := [text("run.count", name=name, count=count) for name, count in names]:
        lines.append(text("run.means", means=techniques))
    if used.get("redo"):
        lines.append(text("run.redone", count=used["redo"]))
    if skips := capture.events("skipped"):
        rows = [row for event in skips for row in event.rows][:_MAX_ROWS]
        lines.append(text("run.skipped", count=len(skips), rows=rows or "?"))
    return lines or ([] if exit_code(capture) else [text("run.unneeded")])


def next_step(capture: Capture) -> tuple[Text, str] | None:
    """Choose the command that the reader should run next. Returns its label, and the command."""
    started = capture.last(Started)
    if ran_out(capture) and started:
        words = ["oomcast", "plan"]
        if started.gpu_spec:
            words += ["--gpu", option_name(started.gpu_spec)]
        if started.memory_limit:
            words += ["--memory-limit", exact_size(started.memory_limit, ("GiB", "MiB"))]
        return text("run.next_plan"), shlex.join([*words, "--", *started.command])
    if capture.path and capture.all(Step):
        return text("run.next_report"), shlex.join(["oomcast", "report", str(capture.path)])
    return None


def to_json(capture: Capture) -> dict[str, object]:
    failure = capture.first_failure() if ran_out(capture) else None
    causes = diagnose_run(capture) if failure else []
    oom = failure and {
        "steps_done": failure.steps_done,
        "gpu": failure.gpu,
        "phase": failure.moment.phase,
        "requested_bytes": failure.requested,
        "rows": blamed_rows(capture),
    }
    return {
        "exit_code": exit_code(capture),
        "steps": capture.last_step(),
        "oom": oom,
        "cause": causes[0].id if causes else None,
        "causes": causes,
        "means": {name: count for name, count in counts(capture).items() if name in TECHNIQUES},
        "redos": counts(capture).get("redo", 0),
        "skipped_rows": [row for event in capture.events("skipped") for row in event.rows],
        "growth": capture.all(Growth),
        "leak": capture.last(Leak),
        "events": capture.all(GuardEvent),
        "gpus": [
            {key: getattr(usage, key) for key in ("peak_allocated", "peak_reserved", "limit")}
            for usage in capture.usages()
        ],
        "capture": capture.path,
    }
