"""The order in which the parts are switched on, once the job has imported torch."""

from __future__ import annotations

import collections
import contextlib
import os
import re
from typing import Any

from oomcast.agent import patching
from oomcast.common.capture.file import Writer
from oomcast.common.capture.job import Setup
from oomcast.common.capture.request import Request
from oomcast.common.catalog.frameworks import OLDEST


def install(request: Request, writer: Writer) -> None:
    if request.gpu_spec:
        for name in OLDEST:
            patching.when_imported(name)(lambda module: _refuse_if_old(module, writer))
    patching.when_imported("torch")(lambda torch: _wire(request, writer))


def _refuse_if_old(module: Any, writer: Writer) -> None:
    """Our process sees the version, and says what to do."""
    name, version = module.__name__, str(module.__version__)
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < OLDEST[name]:
        writer.write(Setup({name: version}))
        os._exit(3)


def _wire(request: Request, writer: Writer) -> None:
    virtual = request.gpu_spec is not None
    if virtual:
        _start_virtual(request, writer)
    # Whatever goes wrong in watching, a real job goes on.
    with contextlib.suppress(*(() if virtual else (Exception,))):
        from oomcast.agent import overrides
        from oomcast.agent.observe.setup import SetupRecorder

        overrides.install(request.overrides, writer)
        SetupRecorder(writer, virtual).install()
        if request.mode == "plan":
            from oomcast.agent.forecast import record
            from oomcast.agent.virtual_gpu.machine import machine

            record.install(request, machine.journal, writer)
        if request.mode == "run" or request.guard:
            from oomcast.agent import guard

            guard.install(request, writer)


def _start_virtual(request: Request, writer: Writer) -> None:
    from oomcast.agent import virtual_gpu

    virtual_gpu.install(request, writer)

    from oomcast.agent.forecast.record import owners
    from oomcast.agent.virtual_gpu.machine import machine

    owners.models.install(machine.journal)
    if request.mode != "plan":  # nothing will replay it
        machine.journal.events = collections.deque(maxlen=0)  # type: ignore[assignment]
