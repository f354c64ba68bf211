"""Compilers are off: they would trace through the modes, and build kernels for no card."""

from __future__ import annotations

import os
from typing import Any

import torch

from oomcast import patching
from oomcast.virtual import internals, sites
from oomcast.virtual.machine import machine


def install() -> None:
    internals.disable_torchscript()
    os.environ["TORCHDYNAMO_DISABLE"] = "1"

    @patching.wrap(torch, "compile")
    def _(original: Any, model: Any = None, **options: Any) -> Any:
        if isinstance(model, torch.nn.Module) or not sites.is_library(sites.current()):
            machine.note("assumption", "compile")
        return (lambda function: function) if model is None else model
