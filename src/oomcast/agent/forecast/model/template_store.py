"""This module keeps the spans that were executed, and predicts from them those that were not."""

from __future__ import annotations

import bisect
from collections.abc import Hashable
from typing import NamedTuple

from oomcast.agent.forecast.model.signature import Point, Signature
from oomcast.agent.forecast.model.template import Sample, Template
from oomcast.agent.forecast.model.trace import FREE_SURVIVOR, AllocationTrace, CrossSpanEvent
from oomcast.agent.forecast.replay.compiled_trace import Sizes

# Which part of a step a span is, such as its first micro-batch or its optimizer update. Spans of
# one role differ only by their batches.
Role = Hashable
ALIGNMENT = 8  # attention copies its mask unless the length is a multiple of this
MAX_CACHED = 4096  # predictions


class Prediction(NamedTuple):
    """The trace that is predicted for one batch: a template's events, at these sizes."""

    template: Template
    sizes: Sizes  # by the template's columns
    exact: bool  # If not, it is an upper bound or, past the heaviest sample, an extrapolation.


class _Execution(NamedTuple):
    role: Role
    signature: Signature
    counts: tuple[int, ...]
    trace: AllocationTrace


class TemplateStore:
    """Answers "what would this batch allocate?" from the batches that have been executed.

    The recorder adds each executed span as a sample of its role. `predict` then gives the first of
    these that it can:

    - If this very batch was executed, its own sizes.
    - If it lies between two samples that ran the same code, the sizes from their formulas.
    - The sizes of the lightest sample that is at least as heavy, as an upper bound.
    - An extrapolation from the heaviest sample, or failing that, the heaviest sample's own sizes.

    Only the first two can be exact, and `covers` says whether they are. A micro-batch that is
    covered need not be executed. Templates are fitted when first needed, and again after each new
    sample.
    """

    def __init__(self) -> None:
        self.by_values = False  # whether sizes depend on counts of labels or tokens, besides shapes
        self._executions: list[_Execution] = []
        self._by_role: dict[Role, _RoleTemplates] = {}
        self._cache: dict[tuple[Role, Point], Prediction] = {}

    def point(self, signature: Signature, counts: tuple[int, ...]) -> Point:
        """Return a batch's point. Its counts are left out unless they are known to matter."""
        return signature.point(counts if self.by_values else ())

    def add_sample(
        self, role: Role, signature: Signature, counts: tuple[int, ...], trace: AllocationTrace
    ) -> None:
        """Learn from an executed span. `counts` are its batch's numbers of labels and tokens."""
        depends_on_counts = any(
            (known.role, known.signature) == (role, signature)
            and known.counts != counts
            and _differ(known.trace, trace)
            for known in self._executions
        )
        self._executions.append(_Execution(role, signature, counts, trace))
        self._index(self._executions[-1])
        if depends_on_counts:
            self.use_counts()

    def use_counts(self) -> None:
        """From now on, tell batches apart by their numbers of labels and tokens too."""
        if not self.by_values:
            self.by_values = True
            self._reindex()

    def discard_last_sample(self, role: Role) -> None:
        """Forget the role's latest sample, unless it is the only one."""
        places = [place for place, known in enumerate(self._executions) if known.role == role]
        if len(places) > 1:
            del self._executions[places[-1]]
            self._reindex()

    def _reindex(self) -> None:
        self._by_role = {}
        for execution in self._executions:
            self._index(execution)

    def knows(self, role: Role) -> bool:
        """Whether the role has any sample. `predict` needs one."""
        return role in self._by_role

    def executed(self, role: Role, point: Point) -> AllocationTrace | None:
        """Return the trace of this very batch, if it has been executed in this role."""
        return self._by_role[role].traces.get(point) if role in self._by_role else None

    def covers(self, role: Role, point: Point) -> bool:
        """Whether the prediction for this batch is exact."""
        return role in self._by_role and self._by_role[role].covers(point)

    def bounds(self, role: Role, point: Point) -> bool:
        """Whether a batch at least as heavy has been executed."""
        return role in self._by_role and bool(self._by_role[role].heavier(point))

    def excess(self, role: Role, point: Point) -> float:
        """Return how many times larger a batch is than the largest executed one, at least 1."""
        samples = self._by_role[role].traces
        tokens = point.tokens / max(1, *(sample.tokens for sample in samples))
        return max(1.0, tokens, point.elements / max(1, *(sample.elements for sample in samples)))

    def extent(self, role: Role, point: Point) -> list[Point]:
        """Return the samples that this batch could be interpolated between, from light to heavy."""
        return self._by_role[role].comparable(point) if role in self._by_role else []

    def predict(self, role: Role, point: Point) -> Prediction:
        """Predict this batch's trace, as the class's docstring describes."""
        prediction = self._cache.get((role, point))
        if prediction is None:
            if len(self._cache) >= MAX_CACHED:
                self._cache.clear()
            prediction = self._cache[role, point] = self._by_role[role].predict(point)
        return prediction

    def contradicts(self, role: Role, point: Point, trace: AllocationTrace) -> bool:
        """Whether an executed span's sizes differ from those that were predicted for it."""
        if role not in self._by_role:
            return False
        template, sizes, _ = self.predict(role, point)
        return template.expand(sizes) != trace.sizes()

    def frees_all(self, role: Role, trace: AllocationTrace) -> bool:
        """Whether the role's templates free survivors of each key that this trace does."""
        return all(event.key in self._by_role[role].freed_keys for event in trace.cross_events)

    def _index(self, execution: _Execution) -> None:
        role, signature, counts, trace = execution
        self._by_role.setdefault(role, _RoleTemplates()).add(self.point(signature, counts), trace)
        self._cache.clear()


class _RoleTemplates:
    """The samples of one role, and the templates that have been fitted to them."""

    def __init__(self) -> None:
        self.traces: dict[Point, AllocationTrace] = {}
        self._cross_events: dict[int, set[CrossSpanEvent]] = {}  # by skeleton
        self.freed_keys: set[int] = set()
        self._examples: dict[int, AllocationTrace] = {}  # by skeleton
        self._templates: dict[tuple[object, int], Template] = {}  # by family and skeleton
        self._comparable: dict[tuple[object, bool], list[Point]] = {}  # by family, aligned
        self._covered: dict[Point, bool] = {}

    def add(self, point: Point, trace: AllocationTrace) -> None:
        self.traces[point] = self._examples[trace.skeleton] = trace
        self._cross_events.setdefault(trace.skeleton, set()).update(trace.cross_events)
        self.freed_keys.update(event.key for event in trace.cross_events)
        self._templates.clear()
        self._comparable.clear()
        self._covered.clear()

    def covers(self, point: Point) -> bool:
        covered = self._covered.get(point)
        if covered is None:
            if len(self._covered) >= MAX_CACHED:
                self._covered.clear()
            covered = self._covered[point] = self._is_exact(point)
        return covered

    def _is_exact(self, point: Point) -> bool:
        if point in self.traces:
            return True
        pair = self._neighbours(point)
        return pair is not None and self._template(pair[1]).is_exact_between(*pair)

    def predict(self, point: Point) -> Prediction:
        if point not in self.traces and (pair := self._neighbours(point)):
            template = self._template(pair[1])
            sizes = template.sizes_between(point, *pair)
            return Prediction(template, sizes, template.is_exact_between(*pair))
        sample = point if point in self.traces else self._nearest_bound(point)
        template = self._template(sample)
        if (
            not sample.outweighs(point)
            and sample.family == point.family
            and template.predicts(point)
        ):
            return Prediction(template, template.sizes_between(point, sample, sample), False)
        return Prediction(template, template.sizes_of(sample), sample == point)

    def _neighbours(self, point: Point) -> tuple[Point, Point] | None:
        """Return the samples on either side of this batch, if it can be interpolated between them.

        Both must have run the same code, which the batch is then taken to run too.
        """
        samples = self.comparable(point)
        index = bisect.bisect_left(samples, point.sort_key, key=lambda sample: sample.sort_key)
        if not 0 < index < len(samples):
            return None
        below, above = samples[index - 1], samples[index]
        if self.traces[below].skeleton != self.traces[above].skeleton:
            return None
        return (below, above) if self._template(above).predicts(point) else None

    def comparable(self, point: Point) -> list[Point]:
        """Return the samples that may have run the same code as this batch, from light to heavy.

        They are those of its family whose skeleton has been seen at a length that is aligned, or
        not aligned, as this batch's is.
        """
        aligned = point.length % ALIGNMENT == 0
        if (point.family, aligned) not in self._comparable:
            family = {
                p: trace.skeleton for p, trace in self.traces.items() if p.family == point.family
            }
            seen = {family[p] for p in family if (p.length % ALIGNMENT == 0) == aligned}
            self._comparable[point.family, aligned] = sorted(p for p in family if family[p] in seen)
        return self._comparable[point.family, aligned]

    def heavier(self, point: Point) -> list[Point]:
        return [sample for sample in self.traces if sample.outweighs(point)]

    def _nearest_bound(self, point: Point) -> Point:
        """Return the lightest sample that is at least as heavy; failing that, the heaviest."""
        heavier = self.heavier(point)
        same_family = [s for s in heavier if s.family == point.family]
        above = [s for s in same_family if all(map(int.__ge__, s.values, point.values))]
        if candidates := above or same_family or heavier:
            return min(candidates, key=lambda sample: sample.sort_key)
        return max(self.traces, key=lambda sample: sample.sort_key)

    def _template(self, sample: Point) -> Template:
        """Return the template of all the samples that share this one's family and skeleton."""
        skeleton = self.traces[sample].skeleton
        if (sample.family, skeleton) not in self._templates:
            samples = [
                Sample(point, trace)
                for point, trace in self.traces.items()
                if point.family == sample.family and trace.skeleton == skeleton
            ]
            cross_events = self._all_cross_events(samples[0].trace)
            self._templates[sample.family, skeleton] = Template(samples, cross_events)
        return self._templates[sample.family, skeleton]

    def _all_cross_events(self, trace: AllocationTrace) -> list[CrossSpanEvent]:
        """Return the cross-span events for the template of `trace`'s skeleton.

        In a replay any span may come before this one. So the template frees every survivor that any
        sample of its role was seen to free, even a sample with another skeleton.
        """
        cross_events = set(self._cross_events[trace.skeleton])
        for skeleton, others in self._cross_events.items():
            keys = {cross_event.key for cross_event in cross_events}
            if missing := [e for e in others if e.code == FREE_SURVIVOR and e.key not in keys]:
                places = trace.places_of(self._examples[skeleton])
                cross_events.update(e._replace(position=places[e.position]) for e in missing)
        # At one position, a survivor's stream is recorded before the survivor is freed.
        return sorted(cross_events, key=lambda event: (event.position, -event.code, event))


def _differ(one: AllocationTrace, other: AllocationTrace) -> bool:
    return one.skeleton != other.skeleton or one.sizes() != other.sizes()
