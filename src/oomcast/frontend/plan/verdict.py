"""Turns a forecast's capture into the verdict: whether the job fits, and how sure that is."""

from __future__ import annotations

from dataclasses import dataclass, field

from oomcast.common.capture.advice import Asked, Fix, MaxFit
from oomcast.common.capture.file import Capture
from oomcast.common.capture.job import Crash, Ended, HostMemory, Note, Setup, Started
from oomcast.common.capture.memory import Coverage, Failure, Leak, Usage
from oomcast.common.catalog.gpus import GpuSpec
from oomcast.common.messages.text import Text, text
from oomcast.common.terms import CauseId, NoteKind, Verdict
from oomcast.frontend.diagnosis import Cause, diagnose_run
from oomcast.frontend.plan.versions import too_old

TIGHT = 0.97  # above this share of the limit, a job that fits is "tight"
# A cache that fills the GPU is released when it has to be, and matters only near the limit.
CROWDED = 0.9
EXIT_CODES = {"fits": 0, "tight": 0, "oom": 1, "unknown": 3}


@dataclass
class Result:
    """A forecast's capture with its verdict. The properties read the records that reports use."""

    capture: Capture
    verdict: Verdict = "unknown"
    reasons: list[Text] = field(default_factory=list)  # why it is tight or unknown
    failure: Failure | None = None
    causes: list[Cause] = field(default_factory=list)

    @property
    def fits(self) -> bool | None:
        return None if self.verdict == "unknown" else self.verdict != "oom"

    @property
    def cause(self) -> CauseId | None:
        return self.causes[0].id if self.causes else None

    @property
    def exit_code(self) -> int:
        return EXIT_CODES[self.verdict]

    @property
    def started(self) -> Started:
        return self.capture.last(Started) or Started("plan", [])

    @property
    def asked(self) -> Asked:
        return self.capture.last(Asked) or Asked(self.started.command)

    @property
    def gpu_spec(self) -> GpuSpec | None:
        return self.started.gpu_spec

    @property
    def setup(self) -> Setup:
        return self.capture.setup()

    @property
    def coverage(self) -> Coverage:
        return self.capture.last(Coverage) or Coverage()

    @property
    def crash(self) -> Crash | None:
        """The first exception. A launcher adds one of its own when a rank dies."""
        return next(iter(self.capture.all(Crash)), None)

    @property
    def usages(self) -> list[Usage]:
        return self.capture.usages()

    @property
    def fullest(self) -> Usage | None:
        """The usage of the GPU whose tensors need the most memory."""
        return max(self.usages, key=lambda usage: usage.needed_allocated, default=None)

    @property
    def gpus(self) -> int:
        return max(self.setup.world_size, len(self.usages), self.started.gpus or 1)

    @property
    def overhead(self) -> int:
        """The bytes that the CUDA context and libraries take, outside PyTorch's allocator."""
        return self.gpu_spec.overhead_for(self.setup.world_size) if self.gpu_spec else 0

    @property
    def needs(self) -> int:
        """The least memory that a GPU must have: the tensors at their peak, and the overhead."""
        return self.fullest.needed_allocated + self.overhead if self.fullest else 0

    @property
    def room(self) -> int:
        """The memory that a GPU has, counted in the same way as `needs`."""
        return self.fullest.limit + self.overhead if self.fullest else 0

    @property
    def node_ram(self) -> dict[str, int]:
        """The RAM that a node needs at each stage. Only rank 0 gathers the model to save it."""
        host, ranks = self.capture.last(HostMemory) or HostMemory(), self.setup.ranks_per_node
        stages = {
            "loading": host.loading * ranks,
            "training": host.training * ranks,
            "saving": host.saving and host.saving + host.training * (ranks - 1),
        }
        return {stage: size for stage, size in stages.items() if size}

    @property
    def fixes(self) -> list[Fix]:
        return self.capture.all(Fix)

    @property
    def most(self) -> list[MaxFit]:
        return self.capture.all(MaxFit)

    def notes(self, kind: NoteKind) -> list[Note]:
        return self.capture.notes(kind)


def judge(capture: Capture) -> Result:
    """Give the verdict on a capture, with its causes or the reasons why it is not sure."""
    result = Result(capture)
    failure = capture.first_failure()
    # No guess about a step can save a job that has failed before its first one.
    settled = failure is not None and failure.moment.phase == "setup"
    guesses = [located(note) for note in result.notes("guess") if not settled]
    if old := too_old(result.setup):  # whatever else went wrong may follow from that
        result.reasons = [old]
    elif failure is not None and not guesses:
        result.verdict, result.failure, result.causes = "oom", failure, diagnose_run(capture)
    elif _ran_out(result) and not guesses:
        result.verdict, result.reasons = "oom", _given_up(result)[:1]
    elif reasons := _why_incomplete(result) + guesses:
        result.reasons = reasons
    else:
        result.reasons = _why_tight(result)
        result.verdict = "tight" if result.reasons else "fits"
    return result


def located(note: Note) -> Text:
    """Return a note's sentence, with the file and line that it is about."""
    return text("plan.at", what=note.text, site=note.site) if note.site else note.text


def _ran_out(result: Result) -> bool:
    """Say whether a guarded job ran out of memory.

    Under the guard the virtual GPU raises the error itself, and the job may die of it.
    """
    crash = result.crash
    died = crash is not None and crash.type.endswith("OutOfMemoryError")
    return result.started.guard and (died or bool(_given_up(result)))


def _given_up(result: Result) -> list[Text]:
    return [event.text for event in result.capture.events("skipped", "stopped")]


def _why_incomplete(result: Result) -> list[Text]:
    """Return the reason why the forecast does not cover the whole job, if there is one."""
    crash, ended = result.crash, result.capture.last(Ended)
    if crash is not None:
        whose = "plan.crash_ours" if crash.ours else "plan.crash_theirs"
        return [text(whose, type=crash.type, message=" ".join(crash.message.split())[:400])]
    if ended is not None and ended.exit_code != 0:
        return [text("plan.exit_code", code=ended.exit_code)]
    if ended is None and not result.coverage.finished:
        return [text("plan.cut_off")]
    if not any(usage.needed_allocated for usage in result.usages):
        return [text("plan.no_gpu_used")]
    if not result.coverage.finished or result.capture.damaged:
        return [text("plan.unfinished")]
    over = any(usage.needed_allocated > usage.limit for usage in result.usages)
    if result.started.guard and (over or (result.coverage.cut_short and result.capture.all(Leak))):
        return [text("guard.unproven")]
    return []


def _why_tight(result: Result) -> list[Text]:
    """Return the reasons why a job that fits in the forecast may still fail on a real GPU."""
    reasons, coverage = [], result.coverage
    if (usage := result.fullest) and usage.needed_allocated > TIGHT * usage.limit:
        reasons.append(text("plan.little_spare", spare=usage.limit - usage.needed_allocated))
    elif not result.started.guard and any(  # the guard survives a full cache
        usage.peak_reserved > TIGHT * usage.limit and usage.peak_allocated > CROWDED * usage.limit
        for usage in result.usages
    ):
        reasons.append(text("plan.cache_full"))
    ranges = [(u.reserved_range[-1], u.limit) for u in result.usages if u.reserved_range]
    if over := [most for most, limit in ranges if most > limit]:
        reasons.append(text("plan.streams", most=max(over)))
    last = coverage.first_step + coverage.steps - 1
    if coverage.total_steps and last < coverage.total_steps:
        reasons.append(text("plan.partly", steps=coverage.steps, total=coverage.total_steps))
    elif coverage.cut_short:
        reasons.append(text("plan.cut_short", steps=coverage.steps))
    return reasons
