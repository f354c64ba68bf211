"""What makes a run a dry one, in each Python process of the job and before its first line."""

from __future__ import annotations

import atexit
import gc

from oomcast.agent.sandbox import launchers, redirect, sparse_files, uploads
from oomcast.common.capture.file import Writer
from oomcast.common.capture.request import Request

FULL_COLLECTION_EVERY = 300  # collections of the middle generation


def install(request: Request, writer: Writer) -> None:
    redirect.install(request.scratch)
    uploads.turn_off()
    # The journal's objects would bring on full collections that a real run does not have.
    gc.set_threshold(*gc.get_threshold()[:2], FULL_COLLECTION_EVERY)
    atexit.register(gc.freeze)  # and the one at exit takes a second
    if request.gpu_spec and not request.compute:  # real arithmetic needs every rank
        sparse_files.install()
        launchers.install(request.gpus, writer)
