"""The virtual GPU: tensors with real shapes and no contents, on GPUs that are not there."""

from __future__ import annotations

from oomcast.common.capture.file import Writer
from oomcast.common.capture.request import Request


def install(request: Request, writer: Writer | None = None) -> None:
    """Turn it on for the rest of this process. torch must have been imported, and little else."""
    from oomcast.agent.virtual_gpu import compat, distributed, no_compile, stubs
    from oomcast.agent.virtual_gpu.cuda import api, data_parallel, generators
    from oomcast.agent.virtual_gpu.dispatch import modes
    from oomcast.agent.virtual_gpu.kernels import autocast, composites
    from oomcast.agent.virtual_gpu.machine import machine
    from oomcast.agent.virtual_gpu.tensor import attributes, weights

    machine.start(request, writer)
    parts = (
        modes,
        attributes,
        api,
        generators,
        autocast,
        composites,
        no_compile,
        weights,
        data_parallel,
    )
    for part in (*parts, compat, distributed, stubs):
        part.install()
