"""Steers a dry run: decides which of the job's steps execute, and replays all of them.

The job's own loop always runs, so its epochs, counters and conditions are true. Where a template
already tells what an expensive call would allocate, that call is skipped instead.
"""

from __future__ import annotations

from oomcast.agent.forecast.record import (
    controller,
    no_grad_calls,
    other_ranks,
    plain_loop,
    prefetch,
    trainer,
    updates,
)
from oomcast.agent.forecast.record.scheduler import MicroBatchScheduler
from oomcast.agent.forecast.record.spans import SpanRecorder
from oomcast.agent.observe.steps import tracker
from oomcast.agent.virtual_gpu.journal import Journal
from oomcast.common.capture.file import Writer
from oomcast.common.capture.request import Request


def install(request: Request, journal: Journal, writer: Writer) -> None:
    recorder = SpanRecorder(request, journal, tracker())
    scheduler, inference = MicroBatchScheduler(recorder), no_grad_calls.NoGradCalls(recorder)
    end = controller.ReplayController(scheduler, writer)
    tracker().listeners += [recorder, scheduler]
    prefetch.install(recorder)
    other_ranks.install()
    updates.install(scheduler)
    inference.install()
    plain_loop.PlainLoop(scheduler, inference, end).install()
    trainer.Trainers(scheduler, inference, end).install()
    end.install()
