"""This module holds `Template`, which gives a trace's sizes as a function of the batch."""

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

MIN_SAMPLES = 3  # before a template predicts any batch that was not executed
# A prediction is exact if the sizes with no formula are overestimated by at most this, in all.
MAX_SLACK = 2**20
SizeFormula = Callable[[Vector], int]
_ColumnKey = tuple[Vector, object, tuple[Vector, ...]]  # a `Column`, with its function's code


class Sample(NamedTuple):
    """A batch that was executed, and the trace that it gave."""

    point: Point
    trace: AllocationTrace


class Column(NamedTuple):
    """The slots that had equal sizes in every sample, and so share one formula."""

    sizes: Vector  # by sample
    # A kernel whose size is rounded or stepped gives its own function. Its arguments are fitted.
    function: Callable[..., int] | None = None
    arguments: tuple[Vector, ...] = ()  # each by sample


class Template:
    """Predicts the trace of a new batch, from samples that differ only in their sizes.

    The samples have one skeleton, so they agree on the order of events, and the template reuses
    that order. For each slot it fits a formula to the sizes that the samples had: if a tensor took
    4,096 bytes a token at lengths 100, 200 and 300, it will at length 250 too.

    A model's layers repeat, so thousands of slots have only a few distinct sizes. They are grouped
    into columns, and a prediction is one size for each column. Replay runs `compiled` with those
    sizes. `cross_events` replace the samples' own, which depend on what ran before each of them.
    """

    def __init__(self, samples: Sequence[Sample], cross_events: Iterable[CrossSpanEvent]) -> None:
        self._samples = samples
        self._cross_events = cross_events
        self.trace = samples[-1].trace
        self._sample_index = {sample.point: index for index, sample in enumerate(samples)}
        self._slack: dict[tuple[Point, Point], int] = {}
        numbered: dict[_ColumnKey, int] = {}
        self._columns: list[Column] = []
        self._column_of_slot = []
        for key, function in self._read_columns():
            number = numbered.setdefault(key, len(numbered))
            if number == len(self._columns):
                self._columns.append(Column(key[0], function, key[2]))
            self._column_of_slot.append(number)

    @functools.cached_property
    def compiled(self) -> CompiledTrace:
        """The template's events, in the form that `TraceExecutor` runs."""
        return CompiledTrace(self.trace, self._column_of_slot, self._cross_events)

    def expand(self, sizes: Sizes) -> list[int]:
        """Turn sizes by column into sizes by slot."""
        return [sizes[column] for column in self._column_of_slot]

    def sizes_of(self, sample: Point) -> Sizes:
        """Return the sizes, by column, that one of the samples really had."""
        index = self._sample_index[sample]
        return array("q", [column.sizes[index] for column in self._columns])

    def predicts(self, point: Point) -> bool:
        """Whether there are enough samples, and varied enough, for the formulas to hold here."""
        return len(self._samples) >= MIN_SAMPLES and self._fitter.spans(point.values)

    def is_exact_between(self, below: Point, above: Point) -> bool:
        """Whether the sizes that have no formula hardly differ between these two samples."""
        if (below, above) not in self._slack:
            low, high = self._sample_index[below], self._sample_index[above]
            self._slack[below, above] = sum(
                abs(column.sizes[high] - column.sizes[low]) * self._uses[number]
                for number, column in enumerate(self._columns)
                if self._formulas[number] is None
            )
        return self._slack[below, above] <= MAX_SLACK

    def sizes_between(self, point: Point, below: Point, above: Point) -> Sizes:
        """Predict the sizes, by column, of a batch that lies between two samples.

        A column that has no formula is given the larger of its sizes in those two.
        """
        values = (*point.values, 1)
        low, high = self._sample_index[below], self._sample_index[above]
        sizes = [
            formula(values) if formula else max(column.sizes[low], column.sizes[high])
            for formula, column in zip(self._formulas, self._columns, strict=True)
        ]
        return array("q", sizes)

    def _read_columns(self) -> Iterable[tuple[_ColumnKey, Callable[..., int] | None]]:
        """Yield what tells each slot's column from the others, and the function of its size."""
        traces = [sample.trace for sample in self._samples]
        for slot, sizes in enumerate(zip(*(trace.sizes() for trace in traces), strict=True)):
            if formula := traces[0].allocations[slot].formula:
                formulas = (trace.allocations[slot].formula for trace in traces)
                arguments = tuple(zip(*(each[1] for each in formulas if each), strict=True))
                yield (sizes, getattr(formula[0], "__code__", None), arguments), formula[0]
            else:
                yield (sizes, None, ()), None

    @functools.cached_property
    def _uses(self) -> collections.Counter[int]:
        """How many slots each column has."""
        return collections.Counter(self._column_of_slot)

    @functools.cached_property
    def _fitter(self) -> Fitter:
        return Fitter([sample.point.values for sample in self._samples])

    @functools.cached_property
    def _formulas(self) -> list[SizeFormula | None]:
        return [self._fit(column) for column in self._columns]

    def _fit(self, column: Column) -> SizeFormula | None:
        if (function := column.function) is None:
            polynomial = self._fitter.fit(column.sizes)
            return polynomial.at if polynomial else None
        fits = [fit for fit in map(self._fitter.fit, column.arguments) if fit]
        if len(fits) < len(column.arguments):
            return None
        return lambda values: function(*[fit.at(values) for fit in fits])
