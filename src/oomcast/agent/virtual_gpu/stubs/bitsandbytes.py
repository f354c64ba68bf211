"""bitsandbytes: its CUDA backend's Python runs, and the native calls beneath do nothing."""

from __future__ import annotations

from typing import Any

import torch

from oomcast.agent import patching
from oomcast.agent.virtual_gpu.dispatch import dispatch_mode
from oomcast.agent.virtual_gpu.machine import machine
from oomcast.agent.virtual_gpu.tensor import storage_info
from oomcast.agent.virtual_gpu.tensor.storage_info import Layout
from oomcast.agent.virtual_gpu.thread_state import HOST


class _Native:
    compiled_with_cuda = True

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return lambda *args: 0

    __getitem__ = __getattr__


def install() -> None:
    @patching.when_imported("bitsandbytes.cuda_specs")
    def _(module: Any) -> None:  # or it would load its CUDA library, which needs a driver
        patching.replace(module, "get_cuda_specs", lambda: None)

    if machine.compute:
        return

    @patching.when_imported("bitsandbytes.cextension")
    def _(module: Any) -> None:
        patching.replace(module, "lib", _Native())

    @patching.when_imported("bitsandbytes.functional")
    def _(module: Any) -> None:
        patching.replace(module, "get_paged", _paged)
        patching.wrap(module, "get_ptr")(_pointer)

    @patching.when_imported("bitsandbytes._ops")
    def _(module: Any) -> None:
        op = torch.ops.bitsandbytes.int8_vectorwise_quant.default
        dispatch_mode.HANDLERS[op] = _quantize_rows


def _paged(*shape: int, dtype: Any = torch.float32, device: Any = None) -> Any:
    """Unified memory is outside the allocator, and moves to the host when the GPU is full."""
    machine.note("assumption", "paged")
    tensor = storage_info.make(Layout.dense(shape, dtype), HOST, "paged")
    tensor.is_paged, tensor.page_deviceid = True, device.index if device else 0
    return tensor


def _pointer(original: Any, tensor: Any) -> Any:
    storage_info.written_natively([tensor])
    return original(tensor)


def _quantize_rows(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """LLM.int8 keeps the columns that hold outliers apart. How many depends on the values."""
    source, gpu, name = args[0], storage_info.gpu_of(args[0]), "bitsandbytes::int8_vectorwise_quant"
    scales = storage_info.make(
        Layout.dense([source.numel() // source.shape[-1]], torch.float32), gpu, name
    )
    rows = storage_info.make(Layout.dense(source.shape, torch.int8), gpu, name)
    if not (args[1] if len(args) > 1 else kwargs.get("threshold", 0)):
        return rows, scales, None
    machine.note("assumption", "outliers")
    with dispatch_mode.watching():
        outliers = source.abs() >= 1
        return rows, scales, outliers.new_empty(0, dtype=torch.int64)
