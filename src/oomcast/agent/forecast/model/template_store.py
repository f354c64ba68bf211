"""Executed spans, and what they tell of spans that were not executed."""

from __future__ import annotations

import bisect
from collections.abc import Hashable
from typing import NamedTuple

from oomcast.agent.forecast.model.signature import Point, Signature
from oomcast.agent.forecast.model.template import Sample, Template
from oomcast.agent.forecast.model.trace import RELEASE_CARRIED, AllocationTrace, CrossSpanEvent
from oomcast.agent.forecast.replay.compiled_trace import Sizes

Role = Hashable  # which part of a step, such as its first micro-batch
ALIGNMENT = 8  # attention copies its mask unless the length is a multiple of this
MAX_CACHED = 4096


class Prediction(NamedTuple):
    template: Template
    sizes: Sizes
    exact: bool  # or else an upper bound or, past the heaviest sample, an extrapolation


class TemplateStore:
    def __init__(self) -> None:
        self.by_values = False  # sizes depend on counts of labels or tokens, besides shapes
        self._learned: list[tuple[Role, Signature, tuple[int, ...], AllocationTrace]] = []
        self._by_role: dict[Role, _RoleTemplates] = {}
        self._cache: dict[tuple[Role, Point], Prediction] = {}

    def point(self, signature: Signature, counts: tuple[int, ...]) -> Point:
        return signature.point(counts if self.by_values else ())

    def add_sample(
        self, role: Role, signature: Signature, counts: tuple[int, ...], trace: AllocationTrace
    ) -> None:
        surprising = any(
            known[:2] == (role, signature) and known[2] != counts and _differ(known[3], trace)
            for known in self._learned
        )
        self._learned.append((role, signature, counts, trace))
        self._shelve(*self._learned[-1])
        if surprising:
            self.use_values()

    def use_values(self) -> None:
        if not self.by_values:
            self.by_values = True
            self._shelve_all()

    def discard_samples(self, role: Role) -> None:
        """Forget the role's latest span, unless it is the only one."""
        places = [place for place, learned in enumerate(self._learned) if learned[0] == role]
        if len(places) > 1:
            del self._learned[places[-1]]
            self._shelve_all()

    def _shelve_all(self) -> None:
        self._by_role = {}
        for learned in self._learned:
            self._shelve(*learned)

    def knows(self, role: Role) -> bool:
        return role in self._by_role

    def executed(self, role: Role, point: Point) -> AllocationTrace | None:
        return self._by_role[role].traces.get(point) if role in self._by_role else None

    def covers(self, role: Role, point: Point) -> bool:
        return role in self._by_role and self._by_role[role].covers(point)

    def bounds(self, role: Role, point: Point) -> bool:
        """Whether a batch at least as heavy has been executed."""
        return role in self._by_role and bool(self._by_role[role].heavier(point))

    def excess(self, role: Role, point: Point) -> float:
        """How many times larger a batch is than the largest that was executed."""
        samples = self._by_role[role].traces
        tokens = point.tokens / max(1, *(sample.tokens for sample in samples))
        return max(1.0, tokens, point.elements / max(1, *(sample.elements for sample in samples)))

    def extent(self, role: Role, point: Point) -> list[Point]:
        """The samples that could tell of this batch, from light to heavy."""
        return self._by_role[role].ladder(point) if role in self._by_role else []

    def predict(self, role: Role, point: Point) -> Prediction:
        prediction = self._cache.get((role, point))
        if prediction is None:
            if len(self._cache) >= MAX_CACHED:
                self._cache.clear()
            prediction = self._cache[role, point] = self._by_role[role].predict(point)
        return prediction

    def contradicts(self, role: Role, point: Point, trace: AllocationTrace) -> bool:
        """Whether an executed span is other than what was predicted for it."""
        if role not in self._by_role:
            return False
        template, sizes, _ = self.predict(role, point)
        return template.expand(sizes) != trace.sizes()

    def _shelve(
        self, role: Role, signature: Signature, counts: tuple[int, ...], trace: AllocationTrace
    ) -> None:
        self._by_role.setdefault(role, _RoleTemplates()).add(self.point(signature, counts), trace)
        self._cache.clear()


class _RoleTemplates:
    """The samples of one role."""

    def __init__(self) -> None:
        self.traces: dict[Point, AllocationTrace] = {}
        self._reaches: dict[int, set[CrossSpanEvent]] = {}
        self._examples: dict[int, AllocationTrace] = {}  # by skeleton
        self._templates: dict[tuple[object, int], Template] = {}
        self._ladders: dict[tuple[object, bool], list[Point]] = {}

    def add(self, point: Point, trace: AllocationTrace) -> None:
        self.traces[point] = self._examples[trace.skeleton] = trace
        self._reaches.setdefault(trace.skeleton, set()).update(trace.cross_events)
        self._templates.clear()
        self._ladders.clear()

    def covers(self, point: Point) -> bool:
        if point in self.traces:
            return True
        pair = self._neighbours(point)
        return pair is not None and self._template(pair[1]).is_exact_between(*pair)

    def predict(self, point: Point) -> Prediction:
        if point not in self.traces and (pair := self._neighbours(point)):
            template = self._template(pair[1])
            sizes = template.sizes_between(point, *pair)
            return Prediction(template, sizes, template.is_exact_between(*pair))
        sample = point if point in self.traces else self._bound(point)
        template = self._template(sample)
        if (
            not sample.outweighs(point)
            and sample.family == point.family
            and template.predicts(point)
        ):
            return Prediction(template, template.sizes_between(point, sample, sample), False)
        return Prediction(template, template.sizes_of(sample), sample == point)

    def _neighbours(self, point: Point) -> tuple[Point, Point] | None:
        """The samples on either side, if both ran the code that this batch can be taken to run."""
        ladder = self.ladder(point)
        index = bisect.bisect_left(ladder, point[:3], key=lambda sample: sample[:3])
        if not 0 < index < len(ladder):
            return None
        below, above = ladder[index - 1], ladder[index]
        if self.traces[below].skeleton != self.traces[above].skeleton:
            return None
        return (below, above) if self._template(above).predicts(point) else None

    def ladder(self, point: Point) -> list[Point]:
        """The family's samples in order, of the skeletons that were seen at this alignment."""
        aligned = point.length % ALIGNMENT == 0
        if (point.family, aligned) not in self._ladders:
            family = {
                p: code.skeleton for p, code in self.traces.items() if p.family == point.family
            }
            seen = {family[p] for p in family if (p.length % ALIGNMENT == 0) == aligned}
            self._ladders[point.family, aligned] = sorted(p for p in family if family[p] in seen)
        return self._ladders[point.family, aligned]

    def heavier(self, point: Point) -> list[Point]:
        return [sample for sample in self.traces if sample.outweighs(point)]

    def _bound(self, point: Point) -> Point:
        """The lightest sample that is at least as heavy; failing that, the heaviest."""
        heavier = self.heavier(point)
        kin = [s for s in heavier if s.family == point.family]
        above = [s for s in kin if all(map(int.__ge__, s.values, point.values))]
        if candidates := above or kin or heavier:
            return min(candidates, key=lambda sample: sample[:3])
        return max(self.traces, key=lambda sample: sample[:3])

    def _template(self, sample: Point) -> Template:
        skeleton = self.traces[sample].skeleton
        if (sample.family, skeleton) not in self._templates:
            samples = [
                Sample(point, trace)
                for point, trace in self.traces.items()
                if point.family == sample.family and trace.skeleton == skeleton
            ]
            cross_events = self._all_reaches(samples[0].trace)
            self._templates[sample.family, skeleton] = Template(samples, cross_events)
        return self._templates[sample.family, skeleton]

    def _all_reaches(self, trace: AllocationTrace) -> list[CrossSpanEvent]:
        """Any span may come before this one, so it frees whatever its role was seen to free."""
        cross_events = set(self._reaches[trace.skeleton])
        for skeleton, others in self._reaches.items():
            keys = {cross_event.key for cross_event in cross_events}
            if missing := [r for r in others if r.code == RELEASE_CARRIED and r.key not in keys]:
                places = trace.places_of(self._examples[skeleton])
                cross_events.update(r._replace(position=places[r.position]) for r in missing)
        return sorted(
            cross_events,
            key=lambda cross_event: (cross_event.position, -cross_event.code, cross_event),
        )


def _differ(one: AllocationTrace, other: AllocationTrace) -> bool:
    return one.skeleton != other.skeleton or one.sizes() != other.sizes()
