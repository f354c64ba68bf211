"""Applies a share to the vLLM engine that a script starts by itself, and not through a trainer."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType

from oomcast.agent import patching
from oomcast.agent.overrides.requested import RequestedChanges


def install(requested: RequestedChanges) -> None:
    if "engine_share" not in requested:
        return

    @patching.when_imported("vllm")
    def _(module: ModuleType) -> None:
        @patching.wrap(module.LLM, "__init__")
        def _(original: Callable[..., None], *args: object, **kwargs: object) -> None:
            if requested.pending("engine_share"):
                kwargs["gpu_memory_utilization"] = requested.take("engine_share")
            original(*args, **kwargs)
