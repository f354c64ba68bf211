"""Finds fixes. A forecast takes many seconds, so only the most promising few are tried."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from oomcast.common.capture.advice import Fix, Searched
from oomcast.common.catalog.settings import Changes
from oomcast.common.messages.text import Text, text
from oomcast.frontend.plan.estimate import View, total, views
from oomcast.frontend.plan.job import Job
from oomcast.frontend.plan.paste import mended_command, paste
from oomcast.frontend.plan.remedies import Remedy, remedies
from oomcast.frontend.plan.settings import without_effect
from oomcast.frontend.plan.verdict import Result

Attempt = Callable[[Job, Text], Result]
WANTED = 3
MAX_TRIED, MAX_TRIED_FOR_ONE = 5, 9
MAX_COMBINED = 4
LONG_RUN = 200  # steps, from which a look at the worst batches alone saves time
DOUBTFUL = 0.85
# Room to leave for fragmentation, without and with expandable segments.
SLACK = {False: 1.08, True: 1.01}
_CLASHES = (
    ("guard", "batch"), ("guard", "loss"), ("guard", "checkpointing"), ("zero", "optimizer"),
    ("zero", "adafactor"), ("ddp", "one-card"),
)  # fmt: skip
# Under these causes, a fix that lacks one of these remedies would only put the failure off.
_AT_THE_ROOT = {"leak": {"leak"}, "data-parallel": {"ddp", "one-card"}}


@dataclass
class Candidate:
    remedies: tuple[Remedy, ...]
    estimate: float

    @property
    def names(self) -> frozenset[str]:
        return frozenset(remedy.name for remedy in self.remedies)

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
    def rank(self) -> tuple[bool, int, float]:
        """The GPUs at hand first, then the same training, then speed."""
        more_gpus = any(remedy.more_gpus for remedy in self.remedies)
        cost = math.prod(max(remedy.slowdown, 1.0) * remedy.effort for remedy in self.remedies)
        return more_gpus, sum(remedy.harm for remedy in self.remedies), cost


class Shortlist:
    """The candidates, best first, and what each forecast has taught about the rest."""

    def __init__(self, job: Job, result: Result) -> None:
        assert result.fullest is not None
        self._limit = result.fullest.limit
        self._expandable = "expandable_segments:True" in result.setup.allocator
        self._candidates = _combinations(remedies(job, result), views(result))
        roots = _AT_THE_ROOT.get(result.cause or "", set())
        self._candidates = [c for c in self._candidates if c.names & roots] or self._candidates
        if result.fullest.needed_allocated > self._limit:  # more than fragments are in the way
            self._candidates = [c for c in self._candidates if c.names != {"allocator"}]
        self._errors: dict[frozenset[str], float] = {}  # true need over estimate
        self._broken: list[frozenset[str]] = []
        self._working: set[str] = set()

    def load(self, candidate: Candidate) -> float:
        """The share of the GPU that it is expected to take."""
        known = [names for names in self._errors if names <= candidate.names]
        error = self._errors[max(known, key=len)] if known else 1.0
        slack = SLACK[self._expandable or "allocator" in candidate.names]
        return candidate.estimate * error * slack / self._limit

    def take(self, hopeful: bool) -> Candidate | None:
        """With `hopeful`, the nearest miss will do when nothing is expected to fit."""
        usable = [c for c in self._candidates if not any(b <= c.names for b in self._broken)]
        best = next((candidate for candidate in usable if self.load(candidate) <= 1), None)
        if best is None and hopeful:
            best = min((c for c in usable if self.load(c) < 1.5), key=self.load, default=None)
        if best is not None:
            self._candidates.remove(best)
        return best

    def fitted(self, candidate: Candidate) -> None:
        """More of the same is no new fix."""
        self._working |= candidate.names
        self._broken.append(candidate.names - {"allocator"} or candidate.names)

    def too_large(self, candidate: Candidate, needed: int) -> None:
        self._working |= candidate.names
        self._errors[candidate.names] = max(needed, 0.95 * self._limit) / candidate.estimate

    def broke(self, candidate: Candidate, keys: list[str]) -> None:
        blamed = [r.name for r in candidate.remedies if r.changes.keys() & set(keys)]
        untried = candidate.names - self._working - {"batch", "allocator"}
        self._broken += [frozenset([name]) for name in blamed] or [untried or candidate.names]


def _combinations(options: list[Remedy], moments: list[View]) -> list[Candidate]:
    today = max(map(total, moments))
    found = []
    for count in range(1, MAX_COMBINED + 1):
        for chosen in itertools.combinations(options, count):
            if _compatible(chosen):
                found.append(Candidate(chosen, max(_after(chosen, view) for view in moments)))
    useful = [c for c in found if c.estimate < 0.99 * today or c.names == {"allocator"}]
    return sorted(useful, key=lambda candidate: candidate.rank)


def _compatible(chosen: tuple[Remedy, ...]) -> bool:
    names = {remedy.name for remedy in chosen}
    keys = [key for remedy in chosen for key in remedy.changes]
    if len(names) < len(chosen) or len(set(keys)) < len(keys):
        return False
    return not any(first in names and second in names for first, second in _CLASHES)


def _after(chosen: tuple[Remedy, ...], view: View) -> float:
    for remedy in chosen:
        view = remedy.effect(view)
    return max(total(view), 1.0)


def search(job: Job, result: Result, attempt: Attempt, wanted: int) -> Iterator[Fix | Searched]:
    shortlist, fixes, tried = Shortlist(job, result), 0, 0
    while fixes < wanted and tried < (MAX_TRIED if fixes else MAX_TRIED_FOR_ONE):
        candidate = shortlist.take(hopeful=not fixes)
        if candidate is None:
            break
        tried += 1
        changed = job.changed(candidate.changes)
        screen = result.coverage.steps > LONG_RUN and shortlist.load(candidate) > DOUBTFUL
        trial = _forecast(changed, candidate.title, attempt, screen)
        missed = [] if trial.verdict == "unknown" else without_effect(changed, trial)
        if trial.verdict == "oom" and trial.fullest and not missed:
            shortlist.too_large(candidate, trial.fullest.needed_allocated)
        elif missed or not proves(trial, result):
            shortlist.broke(candidate, missed)
        else:
            shortlist.fitted(candidate)
            fixes += 1
            yield _fix(job, result, candidate, trial)
    yield Searched(tried)


def _forecast(job: Job, title: Text, attempt: Attempt, screen: bool) -> Result:
    if screen:
        trial = attempt(job.with_request(screen=True), text("plan.screening", change=title))
        if not trial.fits:
            return trial
    return attempt(job, text("plan.trying", change=title))


def proves(trial: Result, failed: Result) -> bool:
    """A forecast that ran out of time before the step that needs most has shown nothing."""
    coverage, usage = trial.coverage, failed.fullest
    worst = usage.peak.step if usage and usage.peak else 0
    last = coverage.first_step + coverage.steps - 1
    return bool(trial.fits) and last >= min(worst, coverage.total_steps or worst)


def _fix(job: Job, result: Result, candidate: Candidate, trial: Result) -> Fix:
    caveats = [remedy.caveat for remedy in candidate.remedies if remedy.caveat]
    return Fix(
        title=candidate.title,
        changes=candidate.changes,
        paste=paste(job, result, candidate.changes),
        needs=trial.needs,
        slowdown=round(candidate.slowdown, 2),
        same_training=not any(remedy.harm for remedy in candidate.remedies),
        caveats=caveats + trial.reasons,
        tight=trial.verdict == "tight",
        command=mended_command(job, result, candidate.changes),
    )
