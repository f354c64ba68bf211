"""This module turns a span of the journal into a trace, which can be replayed after any other.

The journal names each tensor by its `Allocation` object, which exists in one execution only. A
trace must stand for many executions, so it names tensors in two other ways:

- A tensor that the span itself allocates is named by its slot: the first is 0, the next is 1.
- A tensor that outlives its span, such as a gradient, is a survivor. It joins a queue, under a
  key that is the same in every step. A later span names it by that key and its place in the queue.

So a replayed step can free what an executed step left behind, and the other way round.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from oomcast.agent.virtual_gpu import journal
from oomcast.agent.virtual_gpu.journal import Allocation

# The journal's events name an `Allocation` object. A trace's events name a slot or a survivor.
ALLOCATE_SLOT = 0  # (code, slot, None)
FREE_SLOT = 1  # (code, slot, None)
RECORD_SLOT_STREAM = 2  # (code, slot, stream), from `Tensor.record_stream`
FREE_SURVIVOR = 3  # a `CrossSpanEvent`
RECORD_SURVIVOR_STREAM = 4  # a `CrossSpanEvent`
ALLOCATOR_CALL = 5  # (code, the journal's code, its subject), for `empty_cache` and the like
Event = tuple[int, int, Any]

UNCAPPED = 2**62  # the cap of a queue that may grow without end
Name = tuple[object, ...]  # what tells an allocation from the others, and is the same in each step


class CrossSpanEvent(NamedTuple):
    """A free, or a `record_stream`, of a tensor that an earlier span left alive."""

    position: int  # It happens just before the trace's event of this index.
    code: int  # FREE_SURVIVOR or RECORD_SURVIVOR_STREAM
    key: int
    older: int  # the survivors ahead of it in its queue
    newer: int  # the survivors behind it; for RECORD_SURVIVOR_STREAM, the stream instead


@dataclass(eq=False)
class AllocationTrace:
    """Everything that one span, such as a micro-batch, asked of the allocator, in order.

    `allocations` says what each slot is: its size, its op and its line of code. `events` says when
    each slot was allocated and freed. `survivors` are the slots that are still alive at the end,
    and `cross_events` are what the span did to the survivors of earlier spans. A trace has no
    addresses and knows no memory limit: replay adds those.

    Two batches of different lengths usually give the same events at different sizes. Such traces
    have the same `skeleton`, and a `Template` is fitted to them. Traces compare by identity.
    """

    allocations: list[Allocation] = field(default_factory=list)  # by slot
    events: list[Event] = field(default_factory=list)
    cross_events: list[CrossSpanEvent] = field(default_factory=list)
    survivors: list[tuple[int, int]] = field(default_factory=list)  # slot, key
    skeleton: int = 0  # a hash that is equal for traces that differ only in their sizes

    def sizes(self) -> list[int]:
        """Return the bytes requested, by slot."""
        return [allocation.size for allocation in self.allocations]

    def places_of(self, other: AllocationTrace) -> list[int]:
        """Map each event position of `other`, a similar trace, to the matching position here.

        Positions match if they lead up to the same allocation.
        """
        own = {name: at for at, name in self._named_allocations()}
        theirs = dict(other._named_allocations())
        places = [len(self.events)]
        for position in reversed(range(len(other.events))):
            if position in theirs:
                places.append(own.get(theirs[position], places[-1]))
            else:  # a free
                freed = places[-1] > 0 and self.events[places[-1] - 1][0] == FREE_SLOT
                places.append(places[-1] - 1 if freed else places[-1])
        return places[::-1]

    def _named_allocations(self) -> Iterable[tuple[int, Name]]:
        """Yield each allocation's position, with a name that it also has in a similar trace."""
        seen: dict[Name, int] = {}
        for position, (code, slot, _) in enumerate(self.events):
            if code == ALLOCATE_SLOT:
                made = self.allocations[slot]
                name = (made.op, made.site, made.module, made.phase)
                seen[name] = seen.get(name, 0) + 1
                yield position, (*name, seen[name])

    def sized_like(self, other: AllocationTrace, sizes: list[int]) -> list[int]:
        """Return this trace's sizes by slot, taking those that `other` also has from `sizes`.

        `sizes` is by `other`'s slots.
        """
        theirs = {name: sizes[other.events[at][1]] for at, name in other._named_allocations()}
        own = self.sizes()
        return [theirs.get(name, own[self.events[at][1]]) for at, name in self._named_allocations()]


class TraceBuilder:
    """Turns journal events into traces, and keeps the queues of survivors as the job runs.

    One builder sees all of a job's spans in order, so that their keys agree. A queue that keeps
    growing is the first sign of a leak.
    """

    def __init__(self) -> None:
        self.queues: list[list[Allocation]] = []  # the live survivors by key, oldest first
        self.gpus = 1
        self.allocated = False  # whether the job has allocated anything at all
        self.uses_streams = False
        self.version = 0  # goes up whenever `caps` would change
        self.bounded: dict[int, int] = {}  # by key, the length of a holder such as a bounded deque
        self.first_key = 0  # of those that are still given out
        self._keys: dict[Name, int] = {}
        self._key_of: dict[Allocation, int] = {}
        self._max_alive: list[int] = []  # by key, the longest that its queue has been
        self._freed: set[int] = set()  # keys of which some survivor has been freed
        self._freed_per_batch: set[int] = set()  # those freed by a span that runs for every batch
        self._latest: list[Allocation] = []  # by key
        self._traces: dict[tuple[int, int], AllocationTrace] = {}

    def record(
        self,
        events: list[journal.Event],
        per_batch: bool = False,
        adopted: Mapping[Allocation, int] | None = None,
    ) -> AllocationTrace:
        """Make the trace of one span's events.

        `per_batch` says that a span like this runs for every batch. `adopted` maps each placeholder
        tensor of a skipped span to the key of the real survivor that it stands in for.
        """
        trace = AllocationTrace()
        slots: dict[Allocation, int] = {}
        freed: list[int] = []
        for code, subject in events:
            if code == journal.FREE and subject in slots:
                freed.append(slots.pop(subject))
                continue
            if freed and code != journal.FREE:
                _append_frees(trace, freed)
            if code == journal.ALLOCATE:
                slot = slots[subject] = len(trace.allocations)
                trace.events.append((ALLOCATE_SLOT, slot, None))
                trace.allocations.append(subject)
                if subject.gpu >= self.gpus:
                    self.gpus = subject.gpu + 1
            elif code == journal.FREE:
                self._free_survivor(trace, subject, per_batch)
            elif code == journal.RECORD_STREAM:
                self._record_stream(trace, slots, *subject)
            else:
                trace.events.append((ALLOCATOR_CALL, code, subject))
        _append_frees(trace, freed)
        self.allocated |= bool(trace.allocations)
        self._add_survivors(trace, slots, adopted or {})
        trace.skeleton = _skeleton(trace)
        return trace

    def renew_keys(self) -> None:
        """Give later survivors new keys, since what was learned of the old ones no longer holds."""
        self._keys, self.first_key = {}, len(self.queues)
        self.version += 1

    def key_of(self, allocation: Allocation) -> int | None:
        """Return the key of a live survivor, or None if `allocation` is not one."""
        return self._key_of.get(allocation)

    def bound(self, key: int, length: int) -> None:
        """Note that the queue of `key` can never be longer than `length`."""
        self.bounded[key] = length
        self.version += 1

    def caps(self) -> list[int]:
        """Return, by key, how long each queue may get in a replay.

        Replay frees the oldest survivors beyond the cap. Without that, a template which lacks one
        of the real run's frees would look like a leak.
        """
        caps = []
        for key, max_alive in enumerate(self._max_alive):
            # A tensor that is replaced in each step may overlap with its successor.
            steady = max_alive <= (2 if key in self._freed else 1)
            caps.append(max_alive if steady or key in self._freed_per_batch else UNCAPPED)
        for key, length in self.bounded.items():
            caps[key] = length
        return caps

    def growing(self) -> list[int]:
        """Return the keys that have been allocated again and again, and never freed."""
        return [key for key in self.piling() if key >= self.first_key and key not in self._freed]

    def piling(self) -> list[int]:
        """Return the keys that pile up over steps, though they may be cleared now and then."""
        caps = self.caps()
        return [
            key for key, alive in enumerate(self._max_alive) if alive > 2 and caps[key] == UNCAPPED
        ]

    def _free_survivor(
        self, trace: AllocationTrace, allocation: Allocation, per_batch: bool
    ) -> None:
        key = self._key_of.pop(allocation, None)
        if key is None:  # oomcast made it while reading batches ahead, so it is not the job's
            return
        queue = self.queues[key]
        older = queue.index(allocation)
        del queue[older]
        trace.cross_events.append(
            CrossSpanEvent(len(trace.events), FREE_SURVIVOR, key, older, len(queue) - older)
        )
        if key not in (self._freed_per_batch if per_batch else self._freed):
            self.version += 1
            self._freed.add(key)
            if per_batch:
                self._freed_per_batch.add(key)

    def _record_stream(
        self,
        trace: AllocationTrace,
        slots: dict[Allocation, int],
        allocation: Allocation,
        stream: int,
    ) -> None:
        self.uses_streams |= stream != allocation.stream
        if allocation in slots:
            trace.events.append((RECORD_SLOT_STREAM, slots[allocation], stream))
        elif (key := self._key_of.get(allocation)) is not None:
            older = self.queues[key].index(allocation)
            trace.cross_events.append(
                CrossSpanEvent(len(trace.events), RECORD_SURVIVOR_STREAM, key, older, stream)
            )

    def _add_survivors(
        self,
        trace: AllocationTrace,
        slots: dict[Allocation, int],
        adopted: Mapping[Allocation, int],
    ) -> None:
        """Put each of the slots that are still alive at the span's end into its key's queue."""
        seen: dict[Name, int] = {}
        for allocation, slot in slots.items():
            name = (allocation.gpu, allocation.op, allocation.site, allocation.module)
            if (key := adopted.get(allocation)) is None:
                seen[name] = seen.get(name, 0) + 1
                key = self._keys.setdefault((name, seen[name]), len(self.queues))
            if key == len(self.queues):
                self.queues.append([])
                self._max_alive.append(0)
                self._latest.append(allocation)
            # Kinds are assigned at an optimizer update, and none may run while this tensor is
            # alive. So it inherits the kind of the previous one with its key.
            allocation.kind = allocation.kind or self._latest[key].kind
            self._latest[key] = allocation
            self.queues[key].append(allocation)
            if len(self.queues[key]) > self._max_alive[key]:
                self._max_alive[key] += 1
                self.version += 1
            self._key_of[allocation] = key
            trace.survivors.append((slot, key))

    def interned(self, trace: AllocationTrace) -> AllocationTrace:
        """Return an equal trace that is already kept, or else keep this one.

        A job that executes the same step again and again then holds one copy of it.
        """
        identity = (trace.skeleton, hash((*trace.sizes(), *trace.cross_events)))
        return self._traces.setdefault(identity, trace)


def _append_frees(trace: AllocationTrace, freed: list[int]) -> None:
    """Move a run of adjacent frees into the trace, sorted by slot.

    Their order makes no difference to the allocator, but it may depend on a hash table, and would
    then give equal spans different skeletons.
    """
    freed.sort()
    for slot in freed:
        trace.events.append((FREE_SLOT, slot, None))
    freed.clear()


def _skeleton(trace: AllocationTrace) -> int:
    """Hash everything about a trace but its sizes and its cross-span events."""
    outline = [(a.op, a.gpu, a.stream, a.formula and len(a.formula[1])) for a in trace.allocations]
    return hash((tuple(trace.events), tuple(trace.survivors), *outline))
