"""Compilers are off: they would trace through the modes, and build kernels for no card."""

from __future__ import annotations

import os
import types
from typing import Any

import torch

from oomcast import patching
from oomcast.virtual import attention, internals, sites
from oomcast.virtual.machine import machine


def install() -> None:
    internals.disable_torchscript()
    internals.C._set_mkldnn_enabled(False)  # its recurrent layers hide what they save
    os.environ["TORCHDYNAMO_DISABLE"] = "1"

    @patching.wrap(torch, "compile")
    def _(original: Any, model: Any = None, **options: Any) -> Any:
        if isinstance(model, torch.nn.Module) or not sites.is_library(sites.current()):
            machine.note("assumption", "compile")
        return (lambda function: function) if model is None else model

    @patching.when_imported("torch.nn.attention.flex_attention")
    def _(module: Any) -> None:
        patching.replace(module, "flex_attention", _flex_attention)


def _flex_attention(query: Any, key: Any, value: Any, *args: Any, **options: Any) -> Any:
    """Compiled, as it is meant to be, it holds what flash attention holds."""
    if machine.compute:
        raise NotImplementedError("The virtual GPU cannot compute flex attention")
    machine.attention_kernels.add("flex")
    with internals.without_function_mode():
        result = attention.fused("flash", query, key, value, None, 0.0, False, None)
    if not (options.get("return_lse") or options.get("return_aux")):
        return result
    sums = result.new_zeros(result.shape[:-1], dtype=torch.float32)
    return result, sums if options.get("return_lse") else types.SimpleNamespace(lse=sums)
