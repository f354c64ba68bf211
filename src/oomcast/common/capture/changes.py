"""The capture's records of a job that changes as it runs, or that handles its own OOM errors."""

from __future__ import annotations

from dataclasses import dataclass, field

from oomcast.common.terms import ChangeKind, RecoveryAction


@dataclass
class Change:
    """From some step on, the job takes memory differently than it did."""

    kind: ChangeKind
    step: int  # It had changed by this step.
    earliest: int  # the first step at which it may have. Equal to `step` where that is known.
    growth: int = 0  # bytes, of one micro-batch or call. Negative if it takes less.
    site: str | None = None  # the line that allocates most of what is new
    count: int = 1  # of the steps that differ, for a change that is "occasional"


@dataclass
class Recovery:
    """The job ran out of memory, caught the error itself, and went on training."""

    action: RecoveryAction
    steps: list[int]  # those that failed
    site: str | None = None  # the `except` that catches the error
    batch_before: int = 0  # rows, if it went on with a smaller micro-batch
    batch_after: int = 0


@dataclass
class Window:
    """The steps among which a change began. All of them are executed."""

    first: int
    last: int
    change: Change
    command: str  # of the process that changed, since a command may start several


@dataclass
class Revisit:
    """What the next launch of the same job must look at, for its forecast to be exact.

    A dry run cannot go back to a step that it has skipped. So it writes this record, and is
    launched again with it. Steps count from 1 in each process, even in a job that resumes.
    """

    checked: list[int] = field(default_factory=list)  # executed, and compared with their templates
    executed: list[int] = field(default_factory=list)  # replayed just as they ran
    windows: list[Window] = field(default_factory=list)
    every_step: bool = False
    data_changes: bool = False  # The job changes its loader, so no batch may be read ahead.
    last_change: int = 0  # the latest step at which the job is known to change
    raises_oom: bool = False  # Executed steps fail at the GPU's limit, for the job to handle.
    every_layer: bool = False  # No layer of a model may be played from another one's tape.

    def merged(self, other: Revisit) -> Revisit:
        """Return all that either of the two asks for."""
        return Revisit(
            sorted({*self.checked, *other.checked}),
            sorted({*self.executed, *other.executed}),
            self.windows + [window for window in other.windows if window not in self.windows],
            self.every_step or other.every_step,
            self.data_changes or other.data_changes,
            max(self.last_change, other.last_change),
            self.raises_oom or other.raises_oom,
            self.every_layer or other.every_layer,
        )
