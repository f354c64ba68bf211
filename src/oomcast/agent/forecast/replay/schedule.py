"""The run in its true order, in a few bytes a step: spans that ran, and spans to be replayed."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from typing import NamedTuple

from oomcast.agent.forecast.model.signature import Signature
from oomcast.agent.forecast.model.template_store import Role
from oomcast.agent.forecast.model.trace import AllocationTrace
from oomcast.common.capture.memory import Batch

NO_INDEX = -1
ACTIVITIES = ("setup", "training", "evaluation", "checkpoint")


class Batches:
    """Every batch of a run. Those of the other ranks follow rank 0's own."""

    def __init__(self) -> None:
        self._signatures: list[Signature] = []
        self._numbers: dict[Signature, int] = {}
        self._ids = array("I")  # by batch, into `_signatures`
        self._values = array("q")  # of each batch in turn: how many counts, its counts, its rows
        self._starts = array("Q", [0])

    def add(self, signature: Signature, counts: Sequence[int], rows: Sequence[int]) -> int:
        number = self._numbers.setdefault(signature, len(self._signatures))
        if number == len(self._signatures):
            self._signatures.append(signature)
        self._ids.append(number)
        self._values.extend((len(counts), *counts, *rows))
        self._starts.append(len(self._values))
        return len(self._ids) - 1

    def signature(self, index: int) -> Signature:
        return self._signatures[self._ids[index]]

    def counts(self, index: int) -> tuple[int, ...]:
        start = self._starts[index] + 1
        return tuple(self._values[start : start + self._values[start - 1]])

    def weight(self, index: int) -> tuple[int, ...]:
        return self.signature(index).point()[:2]

    def record(self, index: int) -> Batch:
        signature, start = self.signature(index), self._starts[index]
        rows = self._values[start + 1 + self._values[start] : self._starts[index + 1]]
        return Batch(signature.shapes(), list(rows), signature.length)


class Entry(NamedTuple):
    """One span. Without a trace, its role's template stands in."""

    trace: AllocationTrace | None
    role: Role = None
    ranks: int = 1  # whose batches are known


class Stage(NamedTuple):
    """A step, or part of what happens before, between or after steps."""

    entries: Sequence[tuple[Entry, int]]  # each with its batch
    activity: str
    steps_done: int  # when it began
    ends_step: bool = False
    executed: bool = True


class Schedule:
    def __init__(self) -> None:
        self.batches = Batches()
        self.ranks = 1
        self._entries: list[Entry] = []
        self._numbers: dict[Entry, int] = {}
        self._order = array("i")  # the number of an entry and its batch, in turn
        self._ends = array("Q", [0])  # into `_order`, by stage
        self._facts = array("q")  # the rest of each stage

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: int) -> Stage:
        if not 0 <= index < len(self):
            raise IndexError(index)
        order = self._order[self._ends[index] : self._ends[index + 1]]
        entries = [(self._entries[n], b) for n, b in zip(order[::2], order[1::2], strict=True)]
        activity, steps_done, ends_step, executed = self._facts[4 * index : 4 * index + 4]
        return Stage(entries, ACTIVITIES[activity], steps_done, bool(ends_step), bool(executed))

    def add(self, entry: Entry, batch: int = NO_INDEX) -> None:
        number = self._numbers.setdefault(entry, len(self._entries))
        if number == len(self._entries):
            self._entries.append(entry)
            self.ranks = max(self.ranks, entry.ranks)
        self._order.extend((number, batch))

    def close(self, activity: str, steps_done: int, ends_step: bool, executed: bool) -> None:
        """What has been added since the last call becomes a stage."""
        if ends_step or len(self._order) > self._ends[-1]:
            self._facts.extend((ACTIVITIES.index(activity), steps_done, ends_step, executed))
            self._ends.append(len(self._order))

    def foresee(self, batch: int, steps_done: int) -> None:
        """Add a step like the last one, with this batch in each of its passes."""
        stages = map(self.__getitem__, reversed(range(len(self))))
        if last := next((stage for stage in stages if stage.ends_step), None):
            for entry, own in last.entries:
                self.add(
                    *(
                        (entry, own)
                        if own == NO_INDEX or entry.trace
                        else (Entry(None, entry.role), batch)
                    )
                )
            self.close("training", steps_done, True, False)

    def repeat(self, stages: range, steps_done: int) -> None:
        for stage in map(self.__getitem__, stages):
            for entry, batch in stage.entries:
                self.add(entry, batch)
            self.close(stage.activity, steps_done, False, False)
