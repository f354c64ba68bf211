"""Runs inside the job, and wires the rest together when torch is first imported."""

from __future__ import annotations

from oomcast.common import debug
from oomcast.common.capture.file import Writer
from oomcast.common.capture.request import Request


def start() -> None:
    from oomcast.agent import crashes, language, sandbox, startup

    request = Request.from_environment()
    if request is None:
        return
    language.requested = request.language
    writer = Writer(request.capture)
    debug.send_to(writer.write)
    if request.mode == "plan":
        sandbox.install(request, writer)
    crashes.install(writer, hide_frames=request.gpu_spec is not None)
    startup.install(request, writer)
