"""TRL: it chooses its loss by whether Triton is installed, which it is wherever there is a GPU."""

from __future__ import annotations

import importlib.util
from typing import Any

from oomcast.agent import patching
from oomcast.agent.virtual_gpu.machine import machine


def install() -> None:
    @patching.when_imported("trl.kernels.chunked_logprob")
    def _(module: Any) -> None:
        if importlib.util.find_spec("triton") is None:
            machine.note("assumption", "no_triton")
