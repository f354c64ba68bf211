"""Follows the time of the host and of each stream, as a job launches kernels and waits for them.

All times are whole nanoseconds, so that equal steps take equal times wherever they begin.
"""

from __future__ import annotations

from typing import NamedTuple

from oomcast.common.terms import TIME_PARTS, TimePart

Queue = tuple[int, int]  # a GPU and one of its streams
# The host's time for a launch, or a kernel that runs, or (with no part) a wait for a stream.
Tick = int | tuple[Queue, TimePart | None, int]

# What the host takes for one operator, with the Python, the views and the dispatch around it.
# Optimum's GPTQ benchmark decodes Llama 2 13B at 37 ms a token for batches of 1, 2 and 4 alike, so
# the host sets that pace, and such a token has 1,868 operators in transformers 4.48.
LAUNCH = 37_000_000 // 1_868


class SpanTime(NamedTuple):
    """The time of one stretch of a job."""

    parts: tuple[int, ...] = (0,) * len(TIME_PARTS)  # in the order of `TIME_PARTS`
    host: int = 0  # that launching its kernels took, whether or not the GPU had to wait for it


class Clock:
    """The host runs ahead of the GPU, and each stream runs its kernels one after another.

    Each moment is counted once: for a kernel that computes in it, or else for what the GPU is
    waiting for, which is a transfer or the host.
    """

    def __init__(self) -> None:
        self.host = 0
        self.burden = 1.0  # what an operator costs the host now, as a multiple of the usual
        self.overriding: TimePart | None = None  # All time counts as this part, while it is set.
        # While this is a list, it gets each launch, kernel and wait, and None for anything else.
        self.log: list[Tick | None] | None = None
        self._ends: dict[Queue, int] = {}  # when each stream will have done all that it was given
        self._counted = 0  # the moment up to which time has been given to a part
        self._transfers: list[tuple[int, int, TimePart]] = []  # each one's start, end and kind
        self._transferred = 0  # when the last of them ends
        self._parts = dict.fromkeys(TIME_PARTS, 0)
        self._launching = self._drained = 0

    @property
    def now(self) -> int:
        """The moment at which everything that has been launched will be over."""
        return max(self.host, self._counted, self._transferred)

    def launch(self, operators: float = 1) -> None:
        """Let the host take its time for so many operators."""
        self._launch(round(operators * self.burden * LAUNCH))

    def _launch(self, duration: int) -> None:
        if self.log is not None:
            self.log.append(duration)
        self.host += duration
        if self.overriding is None:
            self._launching += duration

    def compute(self, queue: Queue, part: TimePart, duration: int) -> None:
        """Run a kernel that has just been launched."""
        if self.log is not None:
            self.log.append((queue, part, duration))
        start = max(self._ends.get(queue, 0), self.host)
        end = self._ends[queue] = start + duration
        if start > self._counted:
            self._wait_until(start)
        self._count(end, part)

    def wait_for(self, queue: Queue) -> None:
        """Make the host wait until a stream has done all that it was given."""
        if self.log is not None:
            self.log.append((queue, None, 0))
        self.host = max(self.host, self.end_of(queue))

    def play(self, ticks: list[Tick]) -> None:
        """Launch and run again what `log` has noted."""
        for tick in ticks:
            if isinstance(tick, int):
                self._launch(tick)
            elif tick[1] is None:
                self.wait_for(tick[0])
            else:
                self.compute(tick[0], tick[1], tick[2])

    def _log_other(self) -> None:
        if self.log is not None:
            self.log.append(None)

    def transfer(self, queues: list[Queue], part: TimePart, duration: int, after: int = 0) -> int:
        """Run a copy or a collective that occupies these streams, and return when it ends."""
        end = max(self.host, after, *map(self.end_of, queues)) + duration
        self._ends.update(dict.fromkeys(queues, end))
        self._note_transfer(end - duration, end, part)
        return end

    def work_on_host(self, duration: int) -> None:
        self.host += duration
        self._note_transfer(self.host - duration, self.host, "offload")

    def _note_transfer(self, start: int, end: int, part: TimePart) -> None:
        self._log_other()
        self._transferred = max(self._transferred, end)
        if end > self._counted:
            self._transfers.append((start, end, part))

    def end_of(self, queue: Queue) -> int:
        return self._ends.get(queue, 0)

    def hold(self, queue: Queue, until: int) -> None:
        """Make a stream wait."""
        self._log_other()
        self._ends[queue] = max(self.end_of(queue), until)

    def synchronize(self, until: int | None = None) -> None:
        """Make the host wait, by default for everything."""
        self._log_other()
        self.host = self.now if until is None else max(self.host, until)

    def add(self, part: TimePart, duration: int) -> None:
        """Let time pass for work whose kernels were not run one by one."""
        self._log_other()
        self._wait_until(self.now)
        self.host = self._counted + duration
        self._count(self.host, part)

    def drain(self) -> SpanTime:
        """Wait for everything, and return the time since the last call."""
        if self.now == self._drained:
            return NO_TIME
        self.add("launching", 0)
        taken = SpanTime(tuple(self._parts.values()), self._launching)
        self._parts, self._launching, self._drained = dict.fromkeys(TIME_PARTS, 0), 0, self.host
        return taken

    def _wait_until(self, moment: int) -> None:
        """Count a time in which no kernel computes."""
        if self._transfers:
            for start, end, part in sorted(self._transfers):
                self._count(min(start, moment), "launching")
                self._count(min(end, moment), part)
            self._transfers = [each for each in self._transfers if each[1] > moment]
        self._count(moment, "launching")

    def _count(self, until: int, part: TimePart) -> None:
        if until > self._counted:
            self._parts[self.overriding or part] += until - self._counted
            self._counted = until


NO_TIME = SpanTime()
