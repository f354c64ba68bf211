"""Which batch to execute next, so that few executions tell of all the rest."""

from __future__ import annotations

from typing import Generic, Protocol, TypeVar

from oomcast.agent.forecast.model.signature import Point, Signature
from oomcast.agent.forecast.model.template_store import ALIGNMENT, Role, TemplateStore


class Described(Protocol):
    signature: Signature
    counts: tuple[int, ...]


B = TypeVar("B", bound=Described)


class BatchSelector(Generic[B]):
    """A thorough one wants every batch predicted exactly; otherwise an upper bound will do."""

    def __init__(self, store: TemplateStore) -> None:
        self.thorough = True
        self._store = store
        self._wanted: dict[Role, dict[Point, B]] = {}
        self._demanded: dict[Role, B] = {}

    def __bool__(self) -> bool:
        return bool(self._demanded) or any(self._wanted.values())

    def knows(self, role: Role, batch: Described) -> bool:
        point = self._point(batch)
        return self._store.covers(role, point) or (
            not self.thorough and self._store.bounds(role, point)
        )

    def consider(self, role: Role, batch: B) -> None:
        if not self.knows(role, batch):
            self._wanted.setdefault(role, {}).setdefault(self._point(batch), batch)

    def demand(self, role: Role, batch: B) -> None:
        """This one decides the verdict, so it is executed whatever is known."""
        if self._store.executed(role, self._point(batch)) is None:
            self._demanded[role] = batch

    def review(self) -> None:
        """After the library has learned something."""
        wanted, self._wanted = self._wanted, {}
        for role, batches in wanted.items():
            for batch in batches.values():
                self.consider(role, batch)

    def reset(self) -> None:
        self._wanted, self._demanded = {}, {}

    def choose(self, role: Role) -> B | None:
        """The heaviest first, then the lightest of its kind, and then by halves."""
        if role in self._demanded:
            return self._demanded.pop(role)
        if not (wanted := self._wanted.get(role)):
            return None
        points = sorted(wanted, key=lambda point: point[:3])
        if unbounded := [point for point in points if not self._store.bounds(role, point)]:
            return wanted.pop(unbounded[-1])
        kin = [point for point in points if _kind(point) == _kind(points[-1])]
        extent = self._store.extent(role, kin[-1])
        if not extent or kin[-1][:3] > extent[-1][:3]:
            return wanted.pop(kin[-1])
        return wanted.pop(kin[0] if kin[0][:3] < extent[0][:3] else kin[len(kin) // 2])

    def _point(self, batch: Described) -> Point:
        return self._store.point(batch.signature, batch.counts)


def _kind(point: Point) -> tuple[object, bool]:
    return point.family, point.length % ALIGNMENT == 0
