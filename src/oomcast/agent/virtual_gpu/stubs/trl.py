"""TRL: notes that without Triton it computes its loss differently than on a GPU machine."""

from __future__ import annotations

import importlib.util
from types import ModuleType

from oomcast.agent import patching
from oomcast.agent.virtual_gpu.machine import machine


def install() -> None:
    @patching.when_imported("trl.kernels.chunked_logprob")
    def _(module: ModuleType) -> None:
        if importlib.util.find_spec("triton") is None:
            machine.note("assumption", "no_triton")
