"""Searches for fixes by forecasting the job again with each.

A forecast takes many seconds, so only the few most promising combinations of remedies are tried.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from oomcast.common import debug
from oomcast.common.capture.advice import Fix, Searched
from oomcast.common.capture.memory import Coverage
from oomcast.common.catalog.settings import EXPANDABLE_SEGMENTS, Changes
from oomcast.common.messages.text import Text, text
from oomcast.common.terms import TIGHT
from oomcast.frontend.plan.estimate import Breakdown, breakdowns, total
from oomcast.frontend.plan.expandable import with_expandable_segments
from oomcast.frontend.plan.job import Job
from oomcast.frontend.plan.paste import mended_command, paste
from oomcast.frontend.plan.remedies import FLASH_ATTN, remedies
from oomcast.frontend.plan.remedy import Remedy, judge_training
from oomcast.frontend.plan.rollout_remedies import needed_groups
from oomcast.frontend.plan.settings import without_effect
from oomcast.frontend.plan.timing import timing_of
from oomcast.frontend.plan.verdict import Result

Attempt = Callable[[Job, Text], Result]
MAX_FIXES = 3
MAX_TRIED = 5  # forecasts, once there is a fix to show
MAX_TRIED_FOR_ONE = 9  # and while there is none
MAX_COMBINED = 4  # remedies in one fix
LONG_RUN = 200  # steps, from which a first look at the worst batches alone saves time
DOUBTFUL = 0.85  # the expected share of the GPU above which a candidate gets that first look
# Room to leave for fragmentation, without and with expandable segments.
SLACK = {False: 1.08, True: 1.01}
# Groups of remedies that are not combined: one does the other's work, or rules it out.
_CLASHES = (
    ("run", "smaller_batch"),
    ("run", "fused_loss"),
    ("run", "checkpointing"),
    ("zero", "small_optimizer"),
    ("zero", "adafactor"),
    ("torchrun", "one_gpu"),
)
# Under these causes, anything but one of the cause's own fixes would only put the failure off.
_ROOT_CAUSES = ("leak", "data-parallel")


@dataclass
class Candidate:
    """A combination of remedies that may become a fix."""

    remedies: tuple[Remedy, ...]
    estimate: float  # the expected peak of the tensors, in bytes

    @property
    def groups(self) -> frozenset[str]:
        return frozenset(remedy.group for remedy in self.remedies)

    @property
    def changes(self) -> Changes:
        return {key: value for remedy in self.remedies for key, value in remedy.changes.items()}

    @property
    def slowdown(self) -> float:
        return math.prod(remedy.slowdown for remedy in self.remedies)

    @property
    def title(self) -> Text:
        return text("fixes.together", parts=[remedy.title for remedy in self.remedies])

    @property
    def sort_key(self) -> tuple[bool, int, float]:
        """Puts first the GPUs at hand, then the least change to the training, then speed."""
        more_gpus = "more_gpus" in self.groups
        cost = math.prod(max(remedy.slowdown, 1.0) * remedy.effort for remedy in self.remedies)
        return more_gpus, sum(remedy.impact for remedy in self.remedies), cost

    def applied_to(self, job: Job) -> Job:
        installs = any(remedy.needs_package == FLASH_ATTN for remedy in self.remedies)
        return job.changed(self.changes).with_request(installs_flash_attn=installs)


class _Goal(NamedTuple):
    """How far a fix's forecast must get: to the step at which the failed job needs most.

    If that step's batch was only found by reading ahead, then reading as far is enough.
    """

    cover_step: int = 0
    read_step: int = 0

    @classmethod
    def of(cls, failed: Result) -> _Goal:
        usage, coverage = failed.fullest, failed.coverage
        worst = usage.peak.step if usage and usage.peak else 0
        was_read_ahead = coverage.read_step > 0 and worst > coverage.last_step
        return cls(read_step=worst) if was_read_ahead else cls(cover_step=worst)

    def is_met_by(self, coverage: Coverage) -> bool:
        last = coverage.last_step
        if last >= (coverage.total_steps or math.inf):
            return True
        return last >= self.cover_step and max(last, coverage.read_step) >= self.read_step


class Shortlist:
    """The candidates that are left, best first, corrected by what each forecast has shown."""

    def __init__(self, job: Job, result: Result) -> None:
        assert result.fullest is not None
        # A job that is only tight needs a fix that leaves it a margin.
        self._limit = result.fullest.limit * (TIGHT if result.fits else 1)
        self._expandable = EXPANDABLE_SEGMENTS in result.setup.allocator
        needed = needed_groups(result)
        self._candidates = _combinations(remedies(job, result), breakdowns(result), needed)
        if result.cause in _ROOT_CAUSES:
            at_the_root = [
                candidate
                for candidate in self._candidates
                if any(result.cause in remedy.fix.causes for remedy in candidate.remedies)
            ]
            self._candidates = at_the_root or self._candidates
        if result.fullest.needed_allocated > self._limit:  # it is not only fragmentation
            self._candidates = [c for c in self._candidates if c.groups != {"expandable"}]
        self._errors: dict[frozenset[str], float] = {}  # the forecast need over our estimate
        self._ruled_out: list[frozenset[str]] = []  # no candidate may hold all of one of these
        self._working: set[str] = set()  # groups that have been seen to take effect

    def load(self, candidate: Candidate) -> float:
        """Return the share of the GPU that a candidate is expected to take."""
        if all(remedy.was_replayed for remedy in candidate.remedies):
            return 0
        known = [groups for groups in self._errors if groups <= candidate.groups]
        error = self._errors[max(known, key=len)] if known else 1.0
        slack = SLACK[self._expandable or "expandable" in candidate.groups]
        return candidate.estimate * error * slack / self._limit

    def take(self, hopeful: bool) -> Candidate | None:
        """Remove and return the best candidate that is expected to fit.

        With `hopeful`, the nearest miss will do when none is.
        """
        usable = [c for c in self._candidates if not any(b <= c.groups for b in self._ruled_out)]
        best = next((candidate for candidate in usable if self.load(candidate) <= 1), None)
        if best is None and hopeful:
            best = min((c for c in usable if self.load(c) < 1.5), key=self.load, default=None)
        if best is not None:
            self._candidates.remove(best)
        return best

    def fitted(self, candidate: Candidate) -> None:
        """Note that a candidate fits. One that only adds to it would be no new fix."""
        self._working |= candidate.groups
        self._ruled_out.append(candidate.groups - {"expandable"} or candidate.groups)

    def too_large(self, candidate: Candidate, needed: int) -> None:
        """Note that a candidate worked but did not fit, and correct the estimates of its like."""
        self._working |= candidate.groups
        self._errors[candidate.groups] = max(needed, 0.95 * self._limit) / candidate.estimate

    def broke(self, candidate: Candidate, keys: list[str]) -> None:
        """Note that a candidate gave no verdict, or that its changes to `keys` had no effect."""
        blamed = [r.group for r in candidate.remedies if r.changes.keys() & set(keys)]
        untried = candidate.groups - self._working - {"smaller_batch", "expandable"}
        self._ruled_out += [frozenset([group]) for group in blamed] or [untried or candidate.groups]


def _combinations(
    options: list[Remedy], moments: list[Breakdown], needed: frozenset[str]
) -> list[Candidate]:
    """Return each compatible combination that is expected to save memory, best first.

    If some groups are `needed`, it returns those that have one of them, whatever they save.
    """
    today = max(map(total, moments))
    found = []
    for count in range(1, MAX_COMBINED + 1):
        for chosen in itertools.combinations(options, count):
            if _compatible(chosen):
                found.append(Candidate(chosen, max(_after(chosen, memory) for memory in moments)))
    saving = (c for c in found if c.estimate < 0.99 * today or c.groups == {"expandable"})
    useful = (c for c in found if c.groups & needed) if needed else saving
    return sorted(useful, key=lambda candidate: candidate.sort_key)


def _compatible(chosen: tuple[Remedy, ...]) -> bool:
    groups = {remedy.group for remedy in chosen}
    keys = [key for remedy in chosen for key in remedy.changes]
    if len(groups) < len(chosen) or len(set(keys)) < len(keys):
        return False
    return not any(first in groups and second in groups for first, second in _CLASHES)


def _after(chosen: tuple[Remedy, ...], memory: Breakdown) -> float:
    for remedy in chosen:
        memory = remedy.effect(memory)
    return max(total(memory), 1.0)


def for_trials(job: Job, result: Result) -> Job:
    """Return the job with time enough to get as far as its first forecast did."""
    return job.with_request(**_Goal.of(result)._asdict())


def search(job: Job, result: Result, attempt: Attempt, wanted: int) -> Iterator[Fix | Searched]:
    """Yield up to `wanted` fixes that were forecast to fit, and then `Searched`.

    Of those that change the training equally little, the one that is forecast to be fastest leads.
    """
    shortlist, tried, out_of_time = Shortlist(job, result), 0, 0
    job, goal, fixes = for_trials(job, result), _Goal.of(result), list[tuple[Candidate, Fix]]()
    known: list[tuple[Changes, Result]] = [({}, result)]  # each forecast so far, and its changes
    while len(fixes) < wanted and tried < (MAX_TRIED if fixes else MAX_TRIED_FOR_ONE):
        candidate = shortlist.take(hopeful=not fixes)
        if candidate is None:
            break
        tried += 1
        changed = candidate.applied_to(job)
        screen = result.coverage.steps > LONG_RUN and shortlist.load(candidate) > DOUBTFUL
        trial = _replayed(candidate, known) or _forecast(changed, candidate.title, attempt, screen)
        known.append((candidate.changes, trial))
        missed = [] if trial.verdict == "unknown" else without_effect(changed, trial)
        debug.log("fixes", f"{candidate.changes}: {_outcome(trial, missed)}")
        no_better = trial.verdict == "oom" or (result.fits and trial.little_margin)
        if no_better and trial.fullest and not missed:
            shortlist.too_large(candidate, trial.fullest.needed_allocated)
        elif missed or not proves(trial, result):
            shortlist.broke(candidate, missed)
            out_of_time += trial.coverage.cut_short and not goal.is_met_by(trial.coverage)
        else:
            shortlist.fitted(candidate)
            fixes.append((candidate, as_fix(job, result, candidate, trial)))
    yield from (fix for _, fix in sorted(fixes, key=lambda found: _rank(*found)))
    yield Searched(tried, out_of_time)


def _rank(candidate: Candidate, fix: Fix) -> tuple[bool, bool, int, float]:
    more_gpus, impact, guess = candidate.sort_key
    return more_gpus, not fix.same_training, impact, fix.slowdown if fix.step_seconds else guess


def _outcome(trial: Result, missed: list[str]) -> str:
    """Describe a fix's forecast for the debug log."""
    said = [f"{trial.verdict} after {trial.coverage.steps} steps", *map(str, trial.reasons)]
    return "; ".join([*said, *(f"{key} had no effect" for key in missed)])


def _replayed(candidate: Candidate, known: list[tuple[Changes, Result]]) -> Result | None:
    """Return the forecast of a candidate that only adds expandable segments to an earlier one."""
    for changes, result in known:
        if candidate.changes == {**changes, "allocator": EXPANDABLE_SEGMENTS}:
            return with_expandable_segments(result)
    return None


def _forecast(job: Job, title: Text, attempt: Attempt, screen: bool) -> Result:
    """Forecast a changed job. With `screen`, stop early if its worst batches do not fit."""
    if screen:
        trial = attempt(job.with_request(screen=True), text("plan.screening", change=title))
        if not trial.fits:
            return trial
    return attempt(job, text("plan.trying", change=title))


def proves(trial: Result, failed: Result) -> bool:
    """Say whether a trial fits and got as far as the step at which the failed job needs most.

    A forecast that ran out of time before that step has shown nothing.
    """
    reached = _Goal.of(failed).is_met_by(_same_job(trial, failed).coverage)
    return bool(trial.fits) and reached and len(trial.jobs) >= len(failed.jobs)


def _same_job(trial: Result, first: Result) -> Result:
    return next((job for job in trial.jobs if job.number == first.number), trial)


def as_fix(job: Job, result: Result, candidate: Candidate, trial: Result) -> Fix:
    before, after = timing_of(result), timing_of(_same_job(trial, result))
    slowdown = after.seconds / before.seconds if before and after else candidate.slowdown
    same, caveats = judge_training(job, result, candidate.remedies, trial)
    return Fix(
        title=candidate.title,
        changes=candidate.changes,
        paste=paste(job, result, candidate.changes),
        needs=trial.needs,
        slowdown=round(slowdown, 2),
        same_training=same,
        caveats=caveats + trial.reasons,
        tight=trial.verdict == "tight",
        command=mended_command(job, result, candidate.changes),
        step_seconds=after.step_seconds if before and after else None,
        total_seconds=after.total_seconds if before and after else None,
    )
