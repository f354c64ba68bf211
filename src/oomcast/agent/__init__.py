"""Runs inside the job, and wires the rest together when torch is first imported."""

from __future__ import annotations

from oomcast.capture.file import Writer
from oomcast.capture.request import Request


def start() -> None:
    request = Request.from_environment()
    if request and request.mode == "plan":
        from oomcast.agent import dry

        dry.install(request, Writer(request.capture))
