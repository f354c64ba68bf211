"""Steers a dry run: decides which of the job's steps execute, and replays all of them.

The job's own loop always runs, so its epochs, counters and conditions are true. Where a template
already tells what an expensive call would allocate, that call is imitated instead.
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
from oomcast.agent.forecast.record.scheduler import Pilot
from oomcast.agent.forecast.record.spans import Session
from oomcast.agent.observe.steps import tracker
from oomcast.agent.virtual_gpu.journal import Journal
from oomcast.common.capture.file import Writer
from oomcast.common.capture.request import Request


def install(request: Request, journal: Journal, writer: Writer) -> None:
    session = Session(request, journal, tracker())
    pilot, inference = Pilot(session), no_grad_calls.Calls(session)
    end = controller.Ending(pilot, writer)
    tracker().listeners += [session, pilot]
    prefetch.install(session)
    other_ranks.install()
    updates.install(pilot)
    inference.install()
    plain_loop.Loop(pilot, inference, end).install()
    trainer.Trainers(pilot, inference, end).install()
    end.install()
