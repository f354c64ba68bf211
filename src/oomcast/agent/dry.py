"""What makes a run a dry one, in each Python process of the job and before its first line."""

from __future__ import annotations

from oomcast.agent import launchers, redirect, uploads
from oomcast.agent.redirect import hollow
from oomcast.capture.file import Writer
from oomcast.capture.request import Request


def install(request: Request, writer: Writer) -> None:
    redirect.install(request.scratch)
    uploads.turn_off()
    if request.card and not request.compute:  # real arithmetic needs every rank
        hollow.install()
        launchers.install(request.gpus, writer)
