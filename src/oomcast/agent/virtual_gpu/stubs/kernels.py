"""Hugging Face's `kernels` package: what it fetches is compiled for a GPU, and cannot run here."""

from __future__ import annotations

import importlib
from types import ModuleType

import torch

from oomcast.agent import patching
from oomcast.agent.virtual_gpu.machine import machine


def install() -> None:
    @patching.when_imported("kernels")
    def _(module: ModuleType) -> None:
        patching.wrap(module, "kernelize", optional=True)(_keep_layers)
        patching.wrap(module, "get_kernel", optional=True)(_get_kernel)


def _keep_layers(
    original: object, model: torch.nn.Module, *args: object, **kwargs: object
) -> torch.nn.Module:
    """Leave a model's layers as they are. Recent transformers asks on each load onto a GPU."""
    machine.note("assumption", "hub_kernels")
    return model


def _get_kernel(original: object, repo_id: str, *args: object, **kwargs: object) -> ModuleType:
    if "flash-attn" in repo_id and not machine.compute:
        return importlib.import_module("flash_attn")  # our stand-in
    machine.note("assumption", "hub_kernels")
    raise FileNotFoundError(f"oomcast's virtual GPU has no stand-in for the kernel {repo_id}")
