"""Records each step of a real run, says why its memory grows, and describes a failure.

Only the allocator's counters are read, so the GPU is never waited for.
"""

from __future__ import annotations

import atexit
import collections
import functools
import math
import os
import sys
from collections.abc import Callable
from types import TracebackType
from typing import Concatenate, ParamSpec, TypeVar

import torch

from oomcast.agent import patching
from oomcast.agent.guard import peer_channel
from oomcast.agent.guard.session import GuardSession
from oomcast.agent.guard.state import is_out_of_memory
from oomcast.agent.monitor import census
from oomcast.agent.monitor.growth import GrowthTrend
from oomcast.agent.monitor.origins import OriginTracker
from oomcast.agent.observe import peaks
from oomcast.agent.observe.batches import BatchInfo
from oomcast.agent.observe.holders import holder_of
from oomcast.agent.observe.steps import Listener, tracker
from oomcast.common import debug
from oomcast.common.capture.guard import Growth, GuardEvent
from oomcast.common.capture.memory import Batch, Failure, Leak, Moment, Step, Usage
from oomcast.common.capture.request import Request
from oomcast.common.messages.text import text

P = ParamSpec("P")
T = TypeVar("T")

_LEAK_WINDOW_AT_FAILURE = 4  # Once the job has run out of memory, so few steps show a leak.
_MAX_RECENT_BATCHES = 256


def _never_raises(
    method: Callable[Concatenate[Monitor, P], T],
) -> Callable[Concatenate[Monitor, P], T | None]:
    """Decorate a method so that its failure is reported and stops the monitor, but not the job."""

    @functools.wraps(method)
    def guarded(monitor: Monitor, /, *args: P.args, **kwargs: P.kwargs) -> T | None:
        if monitor.broken:
            return None
        try:
            return method(monitor, *args, **kwargs)
        except Exception as error:
            monitor.broken = True
            debug.caught("watching the job", error)
            message = text("guard.watch_fault", error=f"{type(error).__name__}: {error}")
            with debug.catching("saying that watching has stopped"):
                monitor.session.write(GuardEvent("fault", message))
            return None

    return guarded


class Monitor(Listener):
    """Watches a job's GPU memory, and writes what it finds to the capture.

    It hears of batches and steps from the step tracker, as a `Listener`, and of failed passes
    from the guard, as its `StepObserver`.
    """

    def __init__(self, request: Request, session: GuardSession) -> None:
        self.session = session
        self.broken = False
        self._recording = request.mode == "run"  # A forecast records its steps by itself.
        self._tracker = tracker()
        self._trend = GrowthTrend()
        self._recent: collections.deque[BatchInfo] = collections.deque(maxlen=_MAX_RECENT_BATCHES)
        self._spans: list[peaks.Span] = []  # one for each GPU that is watched
        self._highest: dict[int, tuple[int, int]] = {}  # peak allocated and reserved, by device
        self._origins: OriginTracker | None = None
        self._steps_since_tracing = 0
        self._explained: set[str] = set()  # the kinds of growth that the user has been told of

    def install(self) -> None:
        self._tracker.listeners.append(self)
        self.session.observer = self
        patching.wrap(sys, "excepthook")(self._job_died)
        if self._recording:
            atexit.register(self._write_usage)

    # What the step tracker calls.

    def batch_fetched(self, batch: BatchInfo) -> None:
        self._recent.append(batch)

    def step_ended(self, step: int, batches: list[BatchInfo]) -> None:
        if self._recording:
            self._record_step(step, batches)

    def training_ended(self, trainer: object) -> None:
        self._abandon_tracing()

    # What the guard calls. `StepObserver` describes each.

    def dataset_rows(self, place: int) -> list[int]:
        batches = self._recent if place < 0 else self._tracker.batches
        return batches[place].rows if -len(batches) <= place < len(batches) else []

    def examine_failure(self, error: BaseException) -> Callable[[], None] | None:
        return self._examine(error)

    def step_restarted(self) -> None:
        self._tracker.enter("forward")

    # Steps.

    def _watched(self) -> list[peaks.Span]:
        """The GPUs to watch: a rank's own, or every one on which a lone process has memory."""
        if not self._spans and torch.cuda.is_initialized():
            used = [d for d in range(torch.cuda.device_count()) if torch.cuda.memory_reserved(d)]
            if "RANK" in os.environ:
                used = sorted(used, key=torch.cuda.memory_reserved)[-1:]
            self._spans = [peaks.Span(device) for device in used or [torch.cuda.current_device()]]
        return self._spans

    def _gpu_number(self, span: peaks.Span) -> int:
        """The number that a GPU has in the capture: its rank if it has one, or else its index."""
        rank = os.environ.get("RANK", "")
        return int(rank) if len(self._spans) == 1 and rank.isdecimal() else span.device

    def _limit(self, span: peaks.Span) -> int:
        return peaks.limit(span.device, self.session.memory_limit)

    def _measure(self, span: peaks.Span, step: int, batch: Batch | None) -> Step:
        """One GPU's peaks since it was last measured, and what it holds now."""
        peak = span.take()
        highest = self._highest.get(span.device, (0, 0))
        self._highest[span.device] = (max(peak[0], highest[0]), max(peak[1], highest[1]))
        return Step(step, *peak, *span.now, batch, self._gpu_number(span))

    @_never_raises
    def _record_step(self, step: int, batches: list[BatchInfo]) -> None:
        batch = _largest(batches)
        records = [self._measure(span, step, batch) for span in self._watched()]
        if not records:  # The job runs on the CPU.
            self.session.write(Step(step, 0, 0, 0, 0, batch, int(os.environ.get("RANK", 0))))
            return
        for record in records:
            self.session.write(record)
        self._trend.add(records[-1])  # The last GPU holds the outputs, which scripts tend to keep.
        self._follow_leak(self._spans[-1])
        self._explain_growth()

    @_never_raises
    def _write_usage(self) -> None:
        typical_allocated, typical_length = self._trend.typical()
        for span in self._spans:
            self._measure(span, 0, None)
            highest = self._highest[span.device]
            usage = Usage(self._gpu_number(span), self._limit(span), *highest, *highest)
            usage.typical_allocated = typical_allocated
            usage.typical_length = typical_length
            self.session.write(usage)

    # Growth.

    @functools.cached_property
    def _first_limit(self) -> int:
        """The limit after the first step, which saves asking the driver after every step."""
        return self._limit(self._spans[-1])

    def _follow_leak(self, span: peaks.Span) -> None:
        """Once memory leaks, trace one step. What the step after it has not freed is the leak."""
        if "leak" in self._explained:
            return
        if self._origins is None:
            if self._trend.leak(self._first_limit, self._tracker.total_steps):
                self._origins = OriginTracker().__enter__()
                self._steps_since_tracing = 0
            return
        self._stop_tracing()
        self._steps_since_tracing += 1
        if self._steps_since_tracing > 1:
            if growth := self._trend.leak(self._first_limit, self._tracker.total_steps):
                self._report_leak(span, growth)
            self._origins = None

    def _stop_tracing(self) -> None:
        if self._origins is not None and self._steps_since_tracing == 0:
            self._origins.__exit__(None, None, None)

    @_never_raises
    def _abandon_tracing(self) -> None:
        self._stop_tracing()
        self._origins = None

    def _report_leak(self, span: peaks.Span, growth: int) -> None:
        self._explained.add("leak")
        found = self._origins.survivor() if self._origins else None
        tensor = found[0] if found else None
        holder = holder_of([found[1]]) if found else None
        where = text("guard.leak_site", site=tensor.site, shape=str(tensor.shape)) if tensor else ""
        if holder:
            where = text("guard.leak_holder", where=where, holder=holder.name)
        if self._origins and self._origins.fault:
            where = text("guard.leak_untraced", where=where, error=self._origins.fault)
        fatal_step = self._trend.fatal_step(growth, self._limit(span))
        total = self._tracker.total_steps
        fate = "guard.leak_survivable" if total and fatal_step > total else "guard.leak_fatal"
        message = text("guard.leak", growth=growth, where=where, fate=text(fate, step=fatal_step))
        gpu = self._gpu_number(span)
        self.session.write(Leak(gpu, growth, tensor, holder.name if holder else None, fatal_step))
        self.session.write(Growth("leak", message, self._trend.steps[-1].step, gpu))

    def _explain_growth(self) -> None:
        """Tell the user, once, of growth that looks like a leak and is not."""
        if self._explained or self._origins is not None or not (found := self._trend.harmless()):
            return
        kind, before, after = found
        self._explained.add(kind)
        latest = self._trend.steps[-1]
        message = text(
            f"guard.growth_{kind.replace('-', '_')}",
            step=after.step,
            before=before.reserved,
            reserved=latest.reserved,
            peak=after.peak_allocated,
            shape=_shape(after),
            earlier=_shape(before),
        )
        self.session.write(Growth(kind, message, latest.step, after.gpu))

    # Failures.

    @_never_raises
    def _examine(self, error: BaseException) -> Callable[[], None] | None:
        """Describe the GPU with the least room, while the failed pass's tensors are still alive."""
        if not self._watched():
            return None
        span = min(
            self._spans, key=lambda s: self._limit(s) - torch.cuda.memory_allocated(s.device)
        )
        job = self._tracker
        training = job.phase in ("forward", "backward", "optimizer") and job.batches
        batch = _largest(job.batches if training else list(self._recent)[-1:])
        allocated = torch.cuda.memory_allocated(span.device)
        reserved = torch.cuda.memory_reserved(span.device)
        wanted = census.request(error, job.phase, _tokens(batch))
        step = 0 if job.phase == "setup" else job.steps_done + 1
        kinds = census.breakdown(span.device, allocated if self._recording else 0)
        moment = Moment(step, job.phase, allocated, reserved, kinds, batch=batch)
        failure = Failure(self._gpu_number(span), job.steps_done, wanted.size, moment, wanted)
        return functools.partial(self._write_failure, span, failure)

    @_never_raises
    def _write_failure(self, span: peaks.Span, failure: Failure) -> None:
        growth = self._trend.leak(self._limit(span), failure.steps_done, _LEAK_WINDOW_AT_FAILURE)
        if growth and "leak" not in self._explained:
            self._report_leak(span, growth)
        self.session.write(failure)
        if self._recording:
            self._write_usage()

    def _job_died(
        self,
        original: Callable[..., object],
        kind: type[BaseException],
        error: BaseException,
        trace: TracebackType | None,
    ) -> None:
        """Record an out-of-memory error that the guard has not, and end the other ranks."""
        fatal = is_out_of_memory(error) and not hasattr(error, "oomcast_reported")
        if fatal and (write := self._examine(error)):
            write()
        original(kind, error, trace)
        if fatal:
            peer_channel.stop_all()


def _largest(batches: list[BatchInfo]) -> Batch | None:
    """The record of the batch that has the most elements."""

    def elements(batch: BatchInfo) -> int:
        return sum(map(math.prod, batch.signature.shapes().values()))

    return max(batches, key=elements).record() if batches else None


def _tokens(batch: Batch | None) -> int:
    """The tokens in a batch, including its padding, or 0 if it is not text."""
    shapes = batch.shapes.items() if batch else ()
    return next((math.prod(shape) for name, shape in shapes if "input_ids" in name), 0)


def _shape(step: Step) -> str:
    """The shape of the largest tensor in a step's batch, such as "4 x 2,048"."""
    shapes = step.batch.shapes.values() if step.batch else ()
    return " x ".join(f"{size:,}" for size in max(shapes, key=math.prod, default=[]))
