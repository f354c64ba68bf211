"""The sizes of one skeleton of events, as a function of the batch."""

from __future__ import annotations

import collections
import functools
from array import array
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from oomcast.agent.forecast.model.fitting import Fitter, Vector
from oomcast.agent.forecast.model.signature import Point
from oomcast.agent.forecast.model.trace import AllocationTrace, CrossSpanEvent
from oomcast.agent.forecast.replay.compiled_trace import CompiledTrace, Sizes

MIN_SAMPLES = 3
NEGLIGIBLE = 2**20  # bytes that all the sizes without a formula may be overestimated by, together
Rule = Callable[[Vector], int]


class Sample(NamedTuple):
    point: Point
    trace: AllocationTrace


class Column(NamedTuple):
    """Allocations that had equal sizes in every sample."""

    sizes: Vector
    function: Callable[..., int] | None = None
    arguments: tuple[Vector, ...] = ()


class Template:
    def __init__(self, samples: Sequence[Sample], cross_events: Iterable[CrossSpanEvent]) -> None:
        self._samples = samples
        self._reaches = cross_events
        self.trace = samples[-1].trace
        self._position = {sample.point: index for index, sample in enumerate(samples)}
        self._slack: dict[tuple[Point, Point], int] = {}
        numbered: dict[tuple[object, ...], int] = {}
        self._columns: list[Column] = []
        self._slots = []
        for column in self._read_columns():
            code = getattr(column.function, "__code__", None)
            number = numbered.setdefault((column.sizes, code, column.arguments), len(numbered))
            if number == len(self._columns):
                self._columns.append(column)
            self._slots.append(number)

    @functools.cached_property
    def compiled(self) -> CompiledTrace:
        return CompiledTrace(self.trace, self._slots, self._reaches)

    def expand(self, sizes: Sizes) -> list[int]:
        """From sizes by column to sizes by slot."""
        return [sizes[column] for column in self._slots]

    def sizes_of(self, sample: Point) -> Sizes:
        index = self._position[sample]
        return array("q", [column.sizes[index] for column in self._columns])

    def predicts(self, point: Point) -> bool:
        return len(self._samples) >= MIN_SAMPLES and self._fitter.spans(point.values)

    def is_exact_between(self, below: Point, above: Point) -> bool:
        if (below, above) not in self._slack:
            low, high = self._position[below], self._position[above]
            uses = collections.Counter(self._slots)
            self._slack[below, above] = sum(
                abs(column.sizes[high] - column.sizes[low]) * uses[number]
                for number, column in enumerate(self._columns)
                if self._rules[number] is None
            )
        return self._slack[below, above] <= NEGLIGIBLE

    def sizes_between(self, point: Point, below: Point, above: Point) -> Sizes:
        """A size that follows no rule is given its larger value at the two neighbours."""
        values, low, high = (*point.values, 1), self._position[below], self._position[above]
        sizes = [
            rule(values) if rule else max(column.sizes[low], column.sizes[high])
            for rule, column in zip(self._rules, self._columns, strict=True)
        ]
        return array("q", sizes)

    def _read_columns(self) -> Iterable[Column]:
        traces = [sample.trace for sample in self._samples]
        for allocations in zip(*(trace.allocations for trace in traces), strict=True):
            sizes = tuple([allocation.size for allocation in allocations])
            if formula := allocations[0].formula:
                arguments = (a.formula[1] for a in allocations if a.formula)
                yield Column(sizes, formula[0], tuple(zip(*arguments, strict=True)))
            else:
                yield Column(sizes)

    @functools.cached_property
    def _fitter(self) -> Fitter:
        return Fitter([sample.point.values for sample in self._samples])

    @functools.cached_property
    def _rules(self) -> list[Rule | None]:
        return [self._rule(column) for column in self._columns]

    def _rule(self, column: Column) -> Rule | None:
        if (function := column.function) is None:
            polynomial = self._fitter.fit(column.sizes)
            return polynomial.at if polynomial else None
        fits = [fit for fit in map(self._fitter.fit, column.arguments) if fit]
        if len(fits) < len(column.arguments):
            return None
        return lambda values: function(*[fit.at(values) for fit in fits])
