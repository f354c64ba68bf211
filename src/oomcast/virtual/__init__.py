"""The virtual GPU: tensors with real shapes and no contents, on cards that are not there."""

from __future__ import annotations

from oomcast.capture.file import Writer
from oomcast.capture.request import Request


def install(request: Request, writer: Writer | None = None) -> None:
    """Turn it on for the rest of this process. torch must have been imported, and little else."""
    from oomcast.virtual import (
        autocast,
        compat,
        composites,
        cuda,
        data_parallel,
        distributed,
        eager,
        generators,
        libraries,
        modes,
        tensors,
        weights,
    )
    from oomcast.virtual.machine import machine

    machine.start(request, writer)
    parts = modes, tensors, cuda, generators, autocast, composites, eager, weights, data_parallel
    for part in (*parts, compat, distributed, libraries):
        part.install()
