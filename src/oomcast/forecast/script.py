"""The run in its true order: pieces that were executed, and stretches that are to be replayed."""

from __future__ import annotations

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from oomcast.capture.memory import Batch
from oomcast.forecast.library import Role
from oomcast.forecast.program import Program
from oomcast.forecast.signature import Signature


class Batches:
    """Every batch of a run, in a few bytes each."""

    def __init__(self) -> None:
        self.signatures: list[Signature] = []
        self.ids = array("I")  # by batch, into `signatures`
        self._numbers: dict[Signature, int] = {}
        self._values = array("q")  # of each batch in turn: how many counts, its counts, its rows
        self._starts = array("Q", [0])

    def __len__(self) -> int:
        return len(self.ids)

    def add(self, signature: Signature, counts: Sequence[int], rows: Sequence[int]) -> int:
        number = self._numbers.setdefault(signature, len(self.signatures))
        if number == len(self.signatures):
            self.signatures.append(signature)
        self.ids.append(number)
        self._values.extend((len(counts), *counts, *rows))
        self._starts.append(len(self._values))
        return len(self.ids) - 1

    def signature(self, index: int) -> Signature:
        return self.signatures[self.ids[index]]

    def counts(self, index: int) -> tuple[int, ...]:
        start = self._starts[index] + 1
        return tuple(self._values[start : start + self._values[start - 1]])

    def rows(self, index: int) -> list[int]:
        start = self._starts[index]
        return list(self._values[start + 1 + self._values[start] : self._starts[index + 1]])

    def weight(self, index: int) -> tuple[int, ...]:
        return self.signature(index).point(self.counts(index))[:2] + self.counts(index)[:1]

    def record(self, index: int) -> Batch:
        signature = self.signature(index)
        return Batch(signature.shapes(), self.rows(index), signature.length)


class Act(NamedTuple):
    """One piece. Without a program, its role's template stands in."""

    role: Role | None
    batch: int | None = None  # counted from the first of its stage
    program: Program | None = None


@dataclass
class Stage:
    """A step, or what happens before, between or after steps."""

    acts: Sequence[Act]
    step: int  # the one that this is, or else the last that has ended
    is_step: bool = False
    batches: range = range(0)
    table: Batches | None = None  # None for training batches, which differ between ranks
    executed: bool = False


@dataclass
class Pattern:
    """The pieces of a step of `size` micro-batches, and those that follow its end."""

    size: int
    during: list[Act]
    after: list[Act] = field(default_factory=list)

    def resized(self, size: int) -> Pattern:
        """The same with fewer micro-batches, as at the end of an epoch: the middle ones go."""
        if size >= self.size:
            return self
        moved: dict[int | None, int | None] = {index: index for index in range(max(size - 1, 1))}
        moved[None] = None
        if size > 1:
            moved[self.size - 1] = size - 1
        during = [act._replace(batch=moved[act.batch]) for act in self.during if act.batch in moved]
        after = [act._replace(batch=None if act.batch is None else size - 1) for act in self.after]
        return Pattern(size, during, after)


@dataclass
class Span:
    """Consecutive steps that were not executed, or evaluation batches when `table` is set."""

    pattern: Pattern
    first_step: int
    starts: array[int]  # each step's first batch, and then the end of the last
    due: dict[int, tuple[str, ...]] = field(default_factory=dict)  # routines that follow a step
    routines: dict[str, list[Stage]] = field(default_factory=dict)
    table: Batches | None = None

    def __len__(self) -> int:
        return len(self.starts) - 1

    def batches(self, index: int) -> range:
        return range(self.starts[index], self.starts[index + 1])

    def stages(self, index: int) -> Iterator[Stage]:
        training, batches = self.table is None, self.batches(index)
        step = self.first_step + index * training
        pattern = self.pattern.resized(len(batches))
        yield Stage(pattern.during, step, training, batches, self.table)
        if pattern.after:
            yield Stage(pattern.after, step, False, batches, self.table)
        for name in self.due.get(step, ()):
            for stage in self.routines.get(name, ()):
                yield Stage(stage.acts, step, False, stage.batches, stage.table)


Script = list[Stage | Span]
