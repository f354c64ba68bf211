"""Steers a dry run: decides which of the job's steps execute, and replays all of them.

The job's own loop always runs, so its epochs, counters and conditions are true. Where a template
already tells what an expensive call would allocate, that call is imitated instead.
"""

from __future__ import annotations

from oomcast.agent.driver import calls, ending, lookahead, loops, peers, trainer, updates
from oomcast.agent.driver.passes import Pilot
from oomcast.agent.driver.session import Session
from oomcast.capture.file import Writer
from oomcast.capture.request import Request
from oomcast.forecast.journal import Journal
from oomcast.observe.steps import tracker


def install(request: Request, journal: Journal, writer: Writer) -> None:
    session = Session(request, journal, tracker())
    pilot, inference = Pilot(session), calls.Calls(session)
    end = ending.Ending(pilot, writer)
    tracker().listeners += [session, pilot]
    lookahead.install(session)
    peers.install()
    updates.install(pilot)
    inference.install()
    loops.Loop(pilot, inference, end).install()
    trainer.Trainers(pilot, inference, end).install()
    end.install()
