"""A span of the journal, in a form that can be replayed after any other span.

What a span allocates and frees itself is known by its slot. A tensor that outlives its span is
a survivor. It joins a queue under a key that is the same in every step, and a later span frees
it by its place in that queue. So a replayed step can free what an executed one left, and back.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from oomcast.agent.virtual_gpu import journal
from oomcast.agent.virtual_gpu.journal import Allocation

MALLOC, RELEASE, RECORD_STREAM_USE, RELEASE_CARRIED, RECORD_CARRIED_STREAM_USE, CALL = range(6)


class CrossSpanEvent(NamedTuple):
    """An event on a survivor of an earlier span, with `older` before it and `newer` after it."""

    position: int
    code: int
    key: int
    older: int
    newer: int  # for SHARE_KEPT, the stream


@dataclass(eq=False)
class AllocationTrace:
    allocations: list[Allocation] = field(default_factory=list)  # by slot
    events: list[tuple[int, int, Any]] = field(default_factory=list)  # code, slot, detail
    cross_events: list[CrossSpanEvent] = field(default_factory=list)
    survivors: list[tuple[int, int]] = field(default_factory=list)  # slot, key
    skeleton: int = 0  # equal for spans that differ only in their sizes

    def sizes(self) -> list[int]:
        return [allocation.size for allocation in self.allocations]

    def places_of(self, other: AllocationTrace) -> list[int]:
        """For each position in a like span, the one here that leads up to the same request."""
        own, theirs = {name: at for at, name in self._landmarks()}, dict(other._landmarks())
        places = [len(self.events)]
        for position in reversed(range(len(other.events))):
            if position in theirs:
                places.append(own.get(theirs[position], places[-1]))
            else:  # a free
                freed = places[-1] > 0 and self.events[places[-1] - 1][0] == RELEASE
                places.append(places[-1] - freed)
        return places[::-1]

    def _landmarks(self) -> Iterable[tuple[int, tuple[Any, ...]]]:
        seen: dict[tuple[Any, ...], int] = {}
        for position, (code, slot, _) in enumerate(self.events):
            if code == MALLOC:
                made = self.allocations[slot]
                name = (made.op, made.site, made.module, made.phase)
                seen[name] = seen.get(name, 0) + 1
                yield position, (*name, seen[name])

    def sized_like(self, other: AllocationTrace, sizes: list[int]) -> list[int]:
        """Its own sizes, except that a request which `other` makes too takes that one's."""
        theirs = {name: sizes[other.events[at][1]] for at, name in other._landmarks()}
        own = self.sizes()
        return [theirs.get(name, own[self.events[at][1]]) for at, name in self._landmarks()]


class TraceBuilder:
    """Turns journal events into traces, and keeps track of the survivors in the real process."""

    def __init__(self) -> None:
        self.queues: list[list[Allocation]] = []
        self.gpus = 1
        self.allocated = False
        self.uses_streams = False
        self.version = 0  # goes up whenever `caps` would change
        self.bounded: dict[int, int] = {}  # keys whose holder is known to have a greatest length
        self._keys: dict[tuple[Any, ...], int] = {}
        self._key_of: dict[Allocation, int] = {}
        self._max_alive: list[int] = []
        self._freed: set[int] = set()
        self._transient: set[int] = set()
        self._latest: list[Allocation] = []
        self._traces: dict[tuple[int, int], AllocationTrace] = {}

    def record(
        self,
        events: list[journal.Event],
        per_batch: bool = False,
        adopted: Mapping[Allocation, int] | None = None,
    ) -> AllocationTrace:
        """`per_batch` says that a span like this runs for every batch.

        An `adopted` allocation takes the key of the survivor that it stands in for.
        """
        trace, slots = AllocationTrace(), dict[Allocation, int]()
        freed: list[int] = []
        for code, subject in events:
            if code == journal.FREE and subject in slots:
                freed.append(slots.pop(subject))
                continue
            if freed and code != journal.FREE:
                _close_frees(trace, freed)
            if code == journal.ALLOCATE:
                slots[subject] = len(trace.allocations)
                trace.events.append((MALLOC, slots[subject], None))
                trace.allocations.append(subject)
            elif code == journal.FREE:
                self._drop(trace, subject, per_batch)
            elif code == journal.RECORD_STREAM:
                self._share(trace, slots, *subject)
            else:
                trace.events.append((CALL, code, subject))
        _close_frees(trace, freed)
        self.allocated |= bool(trace.allocations)
        self._keep(trace, slots, adopted or {})
        trace.skeleton = _skeleton(trace)
        return trace

    def key_of(self, allocation: Allocation) -> int | None:
        return self._key_of.get(allocation)

    def bound(self, key: int, length: int) -> None:
        self.bounded[key] = length
        self.version += 1

    def caps(self) -> list[int]:
        """How long each queue can get. Replay sweeps the excess, which a mismatch would leave."""
        caps = [
            most if key in self._transient or most <= 1 + (key in self._freed) else 2**62
            for key, most in enumerate(self._max_alive)
        ]
        for key, length in self.bounded.items():
            caps[key] = length
        return caps

    def growing(self) -> list[int]:
        """Keys that have been allocated again and again, and never freed."""
        return [key for key in self.piling() if key not in self._freed]

    def piling(self) -> list[int]:
        """Keys that pile up over steps, though they may be cleared now and then."""
        caps = self.caps()
        return [key for key, most in enumerate(self._max_alive) if 2 < most < caps[key] == 2**62]

    def _drop(self, trace: AllocationTrace, allocation: Allocation, per_batch: bool) -> None:
        key = self._key_of.pop(allocation, None)
        if key is None:  # made while the data was being walked, which is no part of the job
            return
        queue = self.queues[key]
        older = queue.index(allocation)
        del queue[older]
        trace.cross_events.append(
            CrossSpanEvent(len(trace.events), RELEASE_CARRIED, key, older, len(queue) - older)
        )
        if key not in (self._transient if per_batch else self._freed):
            self.version += 1
            self._freed.add(key)
            if per_batch:
                self._transient.add(key)

    def _share(
        self,
        trace: AllocationTrace,
        slots: dict[Allocation, int],
        allocation: Allocation,
        stream: int,
    ) -> None:
        self.uses_streams |= stream != allocation.stream
        if allocation in slots:
            trace.events.append((RECORD_STREAM_USE, slots[allocation], stream))
        elif (key := self._key_of.get(allocation)) is not None:
            older = self.queues[key].index(allocation)
            trace.cross_events.append(
                CrossSpanEvent(len(trace.events), RECORD_CARRIED_STREAM_USE, key, older, stream)
            )

    def _keep(
        self,
        trace: AllocationTrace,
        slots: dict[Allocation, int],
        adopted: Mapping[Allocation, int],
    ) -> None:
        seen: dict[tuple[Any, ...], int] = {}
        for allocation, slot in slots.items():
            name = (allocation.gpu, allocation.op, allocation.site, allocation.module)
            if (key := adopted.get(allocation)) is None:
                seen[name] = seen.get(name, 0) + 1
                key = self._keys.setdefault((name, seen[name]), len(self._keys))
            if key == len(self.queues):
                self.queues.append([])
                self._max_alive.append(0)
                self._latest.append(allocation)
            # Owners are looked for at an update, which may never run while this one is alive.
            allocation.kind = allocation.kind or self._latest[key].kind
            self._latest[key] = allocation
            self.queues[key].append(allocation)
            if len(self.queues[key]) > self._max_alive[key]:
                self._max_alive[key] += 1
                self.version += 1
            self._key_of[allocation] = key
            trace.survivors.append((slot, key))
        self.gpus = max([self.gpus, *(gpu + 1 for gpu in {a.gpu for a in trace.allocations})])

    def interned(self, trace: AllocationTrace) -> AllocationTrace:
        """A job that executes the same step again and again keeps one copy of it."""
        identity = (trace.skeleton, hash((*trace.sizes(), *trace.cross_events)))
        return self._traces.setdefault(identity, trace)


def _close_frees(trace: AllocationTrace, freed: list[int]) -> None:
    """The order of adjacent frees changes nothing, and may depend on a hash table."""
    trace.events += [(RELEASE, slot, None) for slot in sorted(freed)]
    freed.clear()


def _skeleton(trace: AllocationTrace) -> int:
    return hash((tuple(trace.events), tuple(trace.survivors), *_outline(trace.allocations)))


def _outline(allocations: list[Allocation]) -> Iterable[tuple[Any, ...]]:
    for allocation in allocations:
        arity = len(allocation.formula[1]) if allocation.formula else None
        yield allocation.op, allocation.gpu, allocation.stream, arity
