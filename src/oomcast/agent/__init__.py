"""Runs inside the job, and wires the rest together when torch is first imported."""

from __future__ import annotations

from oomcast.capture.file import Writer
from oomcast.capture.request import Request


def start() -> None:
    from oomcast.agent import crashes, dry, wiring

    request = Request.from_environment()
    if request is None:
        return
    writer = Writer(request.capture)
    if request.mode == "plan":
        dry.install(request, writer)
    crashes.install(writer, hide_frames=request.card is not None)
    wiring.install(request, writer)
