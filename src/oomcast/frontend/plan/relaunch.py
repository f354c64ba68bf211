"""Launches a dry run again until every step that it skipped is known to have been safe to skip.

A dry run finds out only afterwards that a job has changed in a step that it skipped, or that the
job would have caught an OOM error there. It cannot go back, so it asks for another launch, and says
which steps that one must execute.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable

from oomcast.common import debug
from oomcast.common.capture.changes import Recovery, Revisit
from oomcast.common.capture.file import Capture
from oomcast.common.capture.job import Crash
from oomcast.common.capture.request import Request

MAX_LAUNCHES = 7  # Each narrows a change down twelvefold, and the last executes every step.
Launch = Callable[[Request], Capture]


def settled_capture(request: Request, launch: Launch) -> Capture:
    """Return the capture of the first launch that leaves nothing in doubt."""
    request, capture = _settle(request, launch(request), launch)
    if not _asked(request, capture).raises_oom:
        return capture
    saved = capture.path.read_bytes() if capture.path else b""
    request = dataclasses.replace(request, revisit=_asked(request, capture))
    _, handled = _settle(request, _again(request, launch), launch)
    if handled.all(Recovery) and not (handled.all(Crash) or handled.first_failure()):
        return handled
    if capture.path:  # The job does not survive the error after all.
        capture.path.write_bytes(saved)
    return capture


def _settle(request: Request, capture: Capture, launch: Launch) -> tuple[Request, Capture]:
    """Launch the job until it asks for nothing more, or for OOM errors to be raised."""
    for launches in range(2, MAX_LAUNCHES + 1):
        revisit, before = _asked(request, capture), request.revisit
        complete = before.every_step and revisit.data_changes == before.data_changes
        settled = not capture.all(Revisit) or complete or request.screen
        settled = settled and revisit.every_layer == before.every_layer
        if settled or revisit.raises_oom != before.raises_oom:
            break
        if revisit == before or launches == MAX_LAUNCHES:
            revisit = dataclasses.replace(revisit, every_step=True)
        request = dataclasses.replace(request, revisit=revisit)
        capture = _again(request, launch)
    return request, capture


def _asked(request: Request, capture: Capture) -> Revisit:
    """Return what this launch was asked to look at, with what its processes ask for now."""
    return functools.reduce(Revisit.merged, capture.all(Revisit), request.revisit)


def _again(request: Request, launch: Launch) -> Capture:
    debug.log("schedule", f"launching the job again, with {request.revisit}")
    return launch(request)
