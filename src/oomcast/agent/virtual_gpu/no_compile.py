"""Compilers are off: they would trace through the modes, and build kernels for no GPU."""

from __future__ import annotations

import os
import types
from typing import Any

import torch

from oomcast.agent import patching
from oomcast.agent.virtual_gpu import call_sites, torch_private
from oomcast.agent.virtual_gpu.kernels import attention
from oomcast.agent.virtual_gpu.machine import machine


def install() -> None:
    torch_private.disable_torchscript()
    torch_private.C._set_mkldnn_enabled(False)  # its recurrent layers hide what they save
    os.environ["TORCHDYNAMO_DISABLE"] = "1"

    @patching.wrap(torch, "compile")
    def _(original: Any, model: Any = None, **options: Any) -> Any:
        if isinstance(model, torch.nn.Module) or not call_sites.is_library(call_sites.current()):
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
    with torch_private.without_function_mode():
        result = attention.fused("flash", query, key, value, None, 0.0, False, None)
    if not (options.get("return_lse") or options.get("return_aux")):
        return result
    sums = result.new_zeros(result.shape[:-1], dtype=torch.float32)
    return result, sums if options.get("return_lse") else types.SimpleNamespace(lse=sums)
