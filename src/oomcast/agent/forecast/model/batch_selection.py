"""Chooses which batch to execute next, so that a few executions predict the rest."""

from __future__ import annotations

from typing import Generic, Protocol, TypeVar

from oomcast.agent.forecast.model.signature import Point, Signature
from oomcast.agent.forecast.model.template_store import ALIGNMENT, Role, TemplateStore


class Described(Protocol):
    """A batch, as far as the selector needs to know it."""

    signature: Signature
    counts: tuple[int, ...]


B = TypeVar("B", bound=Described)


class BatchSelector(Generic[B]):
    """Collects the coming batches that the templates cannot predict, and picks one to execute.

    While `thorough` is set, it wants every batch to be predicted exactly. Otherwise an upper bound
    is enough. The selector is true while some batch is waiting to be executed.
    """

    def __init__(self, store: TemplateStore) -> None:
        self.thorough = True
        self._store = store
        self._wanted: dict[Role, dict[Point, B]] = {}
        self._demanded: dict[Role, B] = {}

    def __bool__(self) -> bool:
        return bool(self._demanded) or any(self._wanted.values())

    def knows(self, role: Role, batch: Described) -> bool:
        """Whether this batch is predicted well enough that it need not be executed."""
        point = self._point(batch)
        return self._store.covers(role, point) or (
            not self.thorough and self._store.bounds(role, point)
        )

    def consider(self, role: Role, batch: B) -> None:
        """Make this batch a candidate, unless it is already predicted well enough."""
        if not self.knows(role, batch):
            self._wanted.setdefault(role, {}).setdefault(self._point(batch), batch)

    def demand(self, role: Role, batch: B) -> None:
        """Have this batch executed next, even if it is predicted, since it decides the verdict."""
        if self._store.executed(role, self._point(batch)) is None:
            self._demanded[role] = batch

    def review(self) -> None:
        """Drop the candidates that are now predicted. Call it after the store gains a sample."""
        wanted, self._wanted = self._wanted, {}
        for role, batches in wanted.items():
            for batch in batches.values():
                self.consider(role, batch)

    def reset(self) -> None:
        self._wanted, self._demanded = {}, {}

    def unbounded(self, role: Role) -> list[Point]:
        """Return the candidates that are heavier than any batch executed, the heaviest last."""
        points = sorted(self._wanted.get(role, ()), key=lambda point: point.sort_key)
        return [point for point in points if not self._store.bounds(role, point)]

    @property
    def has_unbounded(self) -> bool:
        return any(map(self.unbounded, self._wanted))

    def choose(self, role: Role) -> B | None:
        """Remove and return the most useful candidate for this role, if there is any.

        The heaviest comes first, since it bounds the others. Then comes the lightest of its group,
        so that the rest lie between two samples, and then the middle one, as in a bisection.
        """
        if role in self._demanded:
            return self._demanded.pop(role)
        if not (wanted := self._wanted.get(role)):
            return None
        if unbounded := self.unbounded(role):
            return wanted.pop(unbounded[-1])
        points = sorted(wanted, key=lambda point: point.sort_key)
        group = [point for point in points if _group(point) == _group(points[-1])]
        lightest, heaviest = group[0], group[-1]
        samples = self._store.extent(role, heaviest)
        if not samples or heaviest.sort_key > samples[-1].sort_key:
            return wanted.pop(heaviest)
        if lightest.sort_key < samples[0].sort_key:
            return wanted.pop(lightest)
        return wanted.pop(group[len(group) // 2])

    def _point(self, batch: Described) -> Point:
        return self._store.point(batch.signature, batch.counts)


def _group(point: Point) -> tuple[object, bool]:
    """Return a key that is equal for batches which are expected to run the same code."""
    return point.family, point.length % ALIGNMENT == 0
