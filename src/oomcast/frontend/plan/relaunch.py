"""Launches a dry run again until every step that it skipped is known to have been safe to skip.

A dry run finds out only afterwards that a job has changed in a step that it skipped. It cannot go
back, so it asks for another launch, and says which steps that one must execute.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from oomcast.common import debug
from oomcast.common.capture.changes import Revisit
from oomcast.common.capture.file import Capture
from oomcast.common.capture.request import Request

MAX_LAUNCHES = 7  # Each narrows a change down twelvefold, and the last executes every step.
Launch = Callable[[Request], Capture]


def settled_capture(request: Request, launch: Launch) -> Capture:
    """Return the capture of the first launch that leaves nothing in doubt."""
    capture = launch(request)
    for launches in range(1, MAX_LAUNCHES):
        if request.screen or request.revisit.every_step or not capture.all(Revisit):
            break
        revisit = request.revisit
        for asked in capture.all(Revisit):
            revisit = revisit.merged(asked)
        if revisit == request.revisit or launches == MAX_LAUNCHES - 1:
            revisit = dataclasses.replace(revisit, every_step=True)
        debug.log("schedule", f"launching the job again: {revisit}")
        request = dataclasses.replace(request, revisit=revisit)
        capture = launch(request)
    return capture
