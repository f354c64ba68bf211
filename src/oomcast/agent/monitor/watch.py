"""Records each step of a real run, says why its memory grows, and describes a failure.

Only the allocator's counters are read, so the GPU is never waited for.
"""

from __future__ import annotations

import atexit
import collections
import contextlib
import functools
import math
import os
import sys
from collections.abc import Callable
from typing import Any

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
from oomcast.common.capture.guard import Growth, GuardEvent
from oomcast.common.capture.memory import Batch, Failure, Leak, Moment, Step, Usage
from oomcast.common.capture.request import Request
from oomcast.common.messages.text import text

_MIN_STEPS = 4  # that can show a leak, once the job has died
_RECENT = 256  # batches


def _harmless(method: Callable[..., Any]) -> Callable[..., Any]:
    """After a fault of its own, watching says so and stops. The job goes on."""

    @functools.wraps(method)
    def guarded(watch: Monitor, *args: Any) -> Any:
        if watch.broken:
            return None
        try:
            return method(watch, *args)
        except Exception as error:
            watch.broken = True
            message = text("guard.watch_fault", error=f"{type(error).__name__}: {error}")
            with contextlib.suppress(Exception):
                watch.session.write(GuardEvent("fault", message))
            return None

    return guarded


class Monitor(Listener):
    def __init__(self, request: Request, session: GuardSession) -> None:
        self.session, self.broken = session, False
        self._recording = request.mode == "run"  # a forecast keeps its own record
        self._tracker, self._trend = tracker(), GrowthTrend()
        self._recent: collections.deque[BatchInfo] = collections.deque(maxlen=_RECENT)
        self._spans: list[peaks.Span] = []
        self._highest: dict[int, tuple[int, int]] = {}
        self._origins: OriginTracker | None = None
        self._traced = 0  # steps since the search for a leak's line began
        self._said: set[str] = set()

    def install(self) -> None:
        self._tracker.listeners.append(self)
        self.session.locate = self._locate
        self.session.on_redo = lambda: self._tracker.enter("forward")
        self.session.examine = lambda error: self._examine(error) or (lambda: None)
        patching.wrap(sys, "excepthook")(self._died)
        if self._recording:
            atexit.register(self._write_usage)

    def batch_fetched(self, batch: BatchInfo) -> None:
        self._recent.append(batch)

    def _locate(self, place: int) -> list[int]:
        """From 0 among the batches of a Trainer's step, or back from -1 among those fetched."""
        batches = self._recent if place < 0 else self._tracker.batches
        return batches[place].rows if -len(batches) <= place < len(batches) else []

    def _gpus(self) -> list[peaks.Span]:
        """A rank's own GPU, or every GPU on which a lone process has memory."""
        if not self._spans and torch.cuda.is_initialized():
            used = [d for d in range(torch.cuda.device_count()) if torch.cuda.memory_reserved(d)]
            if "RANK" in os.environ:
                used = sorted(used, key=torch.cuda.memory_reserved)[-1:]
            self._spans = [peaks.Span(device) for device in used or [torch.cuda.current_device()]]
        return self._spans

    def _gpu(self, span: peaks.Span) -> int:
        return int(os.environ["RANK"]) if len(self._spans) == 1 and _ranked() else span.device

    def _limit(self, span: peaks.Span) -> int:
        return peaks.limit(span.device, self.session.memory_limit)

    def _measure(self, span: peaks.Span, number: int, batch: Batch | None) -> Step:
        peak, highest = span.take(), self._highest.get(span.device, (0, 0))
        self._highest[span.device] = (max(peak[0], highest[0]), max(peak[1], highest[1]))
        return Step(number, *peak, *span.now, batch, self._gpu(span))

    @_harmless
    def step_ended(self, step: int, batches: list[BatchInfo]) -> None:
        if not self._recording:
            return
        batch = _largest(batches)
        records = [self._measure(span, step, batch) for span in self._gpus()]
        for record in records or [Step(step, 0, 0, 0, 0, batch, int(os.environ.get("RANK", 0)))]:
            self.session.write(record)
        if records:  # the last GPU holds the outputs, which are what scripts keep
            self._trend.add(records[-1])
            self._follow_leak(self._spans[-1])
            self._explain_growth()

    @functools.cached_property
    def _first_limit(self) -> int:
        return self._limit(self._spans[-1])

    def _follow_leak(self, span: peaks.Span) -> None:
        """One step is traced. What it made and the next step has not freed is the leak."""
        if "leak" in self._said:
            return
        if self._origins is None:
            if self._trend.leak(self._first_limit, self._tracker.total_steps):
                self._origins, self._traced = OriginTracker().__enter__(), 0
            return
        self._stop_tracing()
        self._traced += 1
        if self._traced > 1:
            if growth := self._trend.leak(self._first_limit, self._tracker.total_steps):
                self._report_leak(span, growth)
            self._origins = None

    def _stop_tracing(self) -> None:
        if self._origins is not None and not self._traced:
            self._origins.__exit__(None, None, None)

    @_harmless
    def training_ended(self, trainer: Any) -> None:
        self._stop_tracing()
        self._origins = None

    def _report_leak(self, span: peaks.Span, growth: int) -> None:
        self._said.add("leak")
        found = self._origins.survivor() if self._origins else None
        tensor, step = found[0] if found else None, self._trend.steps[-1].step
        fatal, total = self._trend.fatal_step(growth, self._limit(span)), self._tracker.total_steps
        where = text("guard.leak_site", site=tensor.site, shape=str(tensor.shape)) if tensor else ""
        holder = holder_of([found[1]]) if found else None
        if holder:
            where = text("guard.leak_holder", where=where, holder=holder.name)
        fate = "guard.leak_survivable" if total and fatal > total else "guard.leak_fatal"
        message = text("guard.leak", growth=growth, where=where, fate=text(fate, step=fatal))
        self.session.write(Leak(self._gpu(span), growth, tensor, holder and holder.name, fatal))
        self.session.write(Growth("leak", message, step, self._gpu(span)))

    def _explain_growth(self) -> None:
        if not self._said and self._origins is None and (found := self._trend.harmless()):
            kind, then, now = found
            self._said.add(kind)
            values = {
                "step": now.step,
                "before": then.reserved,
                "reserved": self._trend.steps[-1].reserved,
                "peak": now.peak_allocated,
                "shape": _shape(now),
                "earlier": _shape(then),
            }
            message = text(f"guard.growth_{kind.replace('-', '_')}", **values)
            self.session.write(Growth(kind, message, self._trend.steps[-1].step, now.gpu))

    @_harmless
    def _examine(self, error: BaseException) -> Callable[[], None] | None:
        if not self._gpus():
            return None
        span = min(
            self._spans, key=lambda s: self._limit(s) - torch.cuda.memory_allocated(s.device)
        )
        where = self._tracker
        training = where.phase in ("forward", "backward", "optimizer") and where.batches
        batch = _largest(where.batches if training else list(self._recent)[-1:])
        allocated = torch.cuda.memory_allocated(span.device)
        reserved = torch.cuda.memory_reserved(span.device)
        ids = next((v for k, v in batch.shapes.items() if "input_ids" in k), [0]) if batch else [0]
        wanted = census.request(error, where.phase, math.prod(ids))
        step = 0 if where.phase == "setup" else where.steps_done + 1
        kinds = census.breakdown(span.device, allocated if self._recording else 0)
        moment = Moment(step, where.phase, allocated, reserved, kinds, batch=batch)
        failure = Failure(self._gpu(span), where.steps_done, wanted.size, moment, wanted)
        return functools.partial(self._write_failure, span, failure)

    @_harmless
    def _write_failure(self, span: peaks.Span, failure: Failure) -> None:
        growth = self._trend.leak(self._limit(span), failure.steps_done, _MIN_STEPS)
        if growth and "leak" not in self._said:
            self._report_leak(span, growth)
        self.session.write(failure)
        if self._recording:
            self._write_usage()

    @_harmless
    def _write_usage(self) -> None:
        typical, length = self._trend.typical()
        for span in self._spans:
            self._measure(span, 0, None)
            most = self._highest[span.device]
            usage = Usage(self._gpu(span), self._limit(span), *most, *most)
            usage.typical_allocated, usage.typical_length = typical, length
            self.session.write(usage)

    def _died(self, original: Any, kind: Any, error: BaseException, trace: Any) -> None:
        fatal = is_out_of_memory(error) and not hasattr(error, "oomcast_reported")
        if fatal and (write := self._examine(error)):
            write()
        original(kind, error, trace)
        if fatal:
            peer_channel.stop_all()


def _ranked() -> bool:
    return os.environ.get("RANK", "").isdecimal()


def _largest(batches: list[BatchInfo]) -> Batch | None:
    def volume(batch: BatchInfo) -> int:
        return sum(map(math.prod, batch.signature.shapes().values()))

    return max(batches, key=volume).record() if batches else None


def _shape(step: Step) -> str:
    shapes = step.batch.shapes.values() if step.batch else ()
    return " x ".join(f"{size:,}" for size in max(shapes, key=math.prod, default=[]))
