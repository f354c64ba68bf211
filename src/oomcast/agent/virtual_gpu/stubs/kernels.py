"""kernels: what it would fetch from the Hub is compiled for a GPU, and cannot run here."""

from __future__ import annotations

import importlib
from typing import Any

from oomcast.agent import patching
from oomcast.agent.virtual_gpu.machine import machine


def install() -> None:
    @patching.when_imported("kernels")
    def _(module: Any) -> None:
        patching.wrap(module, "kernelize", optional=True)(_keep_layers)
        patching.wrap(module, "get_kernel", optional=True)(_get_kernel)


def _keep_layers(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    """Recent transformers asks for this whenever a model is loaded onto a GPU."""
    machine.note("assumption", "hub_kernels")
    return model


def _get_kernel(original: Any, repo_id: str, *args: Any, **kwargs: Any) -> Any:
    if "flash-attn" in repo_id and not machine.compute:
        return importlib.import_module("flash_attn")  # our stand-in
    machine.note("assumption", "hub_kernels")
    raise FileNotFoundError(f"oomcast's virtual GPU has no stand-in for the kernel {repo_id}")
