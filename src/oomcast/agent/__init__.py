"""The code that runs inside the job's process. It uses only what the job already has installed.

Our process puts a `sitecustomize` on the job's path, which calls `start` in every Python that the
command launches. The agent appends records to the capture, and our process reports them. The few
sentences that the job's process prints or raises by itself go through `language`.
"""

from __future__ import annotations

from oomcast.common import debug
from oomcast.common.capture.file import Writer
from oomcast.common.capture.request import Request


def start() -> None:
    """Do what must come before the job's first line. `startup` does the rest when torch arrives."""
    from oomcast.agent import collector, crashes, language, sandbox, startup, unsupported

    request = Request.from_environment()
    if request is None:
        return
    language.requested = request.language
    writer = Writer(request.capture, signed=request.mode == "plan")
    debug.send_to(writer.write)
    if request.mode == "plan":
        unsupported.install(writer)
        sandbox.install(request, writer)
        collector.install()
    if request.notebook:
        from oomcast.agent.notebook import programs

        programs.patch_pip()
    crashes.install(writer, virtual=request.gpu_spec is not None)
    startup.install(request, writer)
