"""What a fix is, and the one rule that says whether a job with fixes trains the same."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from oomcast.common.catalog.settings import Changes
from oomcast.common.messages.text import Text, text
from oomcast.common.terms import CauseId
from oomcast.frontend.fixes.facts import Circumstance, JobFacts


class Impact(enum.IntEnum):
    """How far a fix changes what the model learns. `plan` prefers the lower values."""

    NONE = 0  # the weights get the same updates
    ROUNDING = 1  # the same arithmetic, at a lower precision
    WEIGHTING = 2  # tokens or rows count for more or less than they did
    METHOD = 3  # other weights are trained, or by another optimizer
    DATA = 4  # much of the data is cut off


@dataclass(frozen=True)
class Difference:
    """How a fix that is harmless in some jobs changes the training of this one."""

    impact: Impact
    reason: Text


def same_training(impacts: Iterable[Impact]) -> bool:
    """Say whether fixes with these impacts, taken together, leave the training the same.

    It is the same if the weights get the same updates. Speed, dropout's draws and what an
    evaluation reports do not count. A fix that is harmless only under a condition counts as
    harmless only where the condition was seen to hold.
    """
    return all(impact is Impact.NONE for impact in impacts)


@dataclass(frozen=True)
class FixSpec:
    """One way to make a job need less memory, or to find out why it failed."""

    id: str
    causes: tuple[CauseId, ...] = ()  # `explain` suggests it for these; `plan` uses its estimate
    # `explain` also suggests it for these kinds of message, whose wording says more than their
    # cause does. They are the kinds in common/oom_forms.py.
    message_kinds: tuple[str, ...] = ()
    # The settings that it changes. Where there is a choice of values, `plan` tries several.
    changes: Changes | Callable[[JobFacts], Changes] = field(default_factory=dict)
    impact: Impact | Callable[[JobFacts, Changes], Impact] = Impact.NONE
    # For a fix that is harmless only under a condition: how it changes a job where that fails.
    difference: Callable[[JobFacts, Changes], Difference | None] = lambda job, changes: None
    # Whether the job does this already, where that is not just having the values in `changes`.
    already_on: Callable[[JobFacts], bool] | None = None
    command: str | None = None  # a line for `explain` to show, before any keys

    # When `explain` may suggest it
    needs: tuple[Circumstance, ...] = ()  # one of these must hold
    unless: tuple[Circumstance, ...] = ()  # none of these may
    since: Mapping[str, tuple[int, ...]] = field(default_factory=dict)  # the releases that have it
    own_key_only: bool = False  # it exists only where explain/own_keys.py has a row for it
    # Whether the settings show that the job lacks it, which makes it the first thing to try.
    shown_missing: Callable[[JobFacts], bool] = lambda job: False

    @property
    def advice(self) -> Text:
        """The sentence with which `explain` suggests it."""
        return text(f"fixes.try_{self.id}")

    def changes_for(self, job: JobFacts) -> Changes:
        return self.changes(job) if callable(self.changes) else dict(self.changes)

    def impact_on(self, job: JobFacts, changes: Changes) -> Impact:
        usual = self.impact if isinstance(self.impact, Impact) else self.impact(job, changes)
        difference = self.difference(job, changes)
        return max(usual, difference.impact) if difference else usual

    def applies_to(self, job: JobFacts) -> bool:
        """Whether it exists for this kind of job, on its machine and in its libraries' releases."""
        needed = not self.needs or not job.circumstances.isdisjoint(self.needs)
        return needed and self.exists_for(job) and job.circumstances.isdisjoint(self.unless)

    def exists_for(self, job: JobFacts) -> bool:
        """Whether the job's libraries are new enough for it, as far as their versions are known."""
        return all(job.versions.get(name, first) >= first for name, first in self.since.items())

    def is_on(self, job: JobFacts) -> bool:
        if self.already_on is not None:
            return self.already_on(job)
        changes = self.changes_for(job)
        return bool(changes) and all(job.get(name) == value for name, value in changes.items())


def scaled_setting(job: JobFacts, name: str, factor: float) -> Changes:
    """Return a setting times a factor, or no change if its value is not known."""
    return {name: max(1, int(job.get(name) * factor))} if job.get(name) else {}
