"""Which kernel `scaled_dot_product_attention` takes, by the rules of CUDA's `sdp_utils.cpp`."""

from __future__ import annotations

import os
from typing import Any, NamedTuple

import torch

from oomcast.agent.virtual_gpu.machine import machine

CUDNN_FIRST_FROM = (2, 11)  # the first release whose bundled cuDNN is new enough
EFFICIENT_GROUPS_FROM = (2, 14)
HALF = (torch.float16, torch.bfloat16)


class Call(NamedTuple):
    query: Any
    key: Any
    value: Any
    mask: Any
    dropout: float
    causal: bool

    @property
    def needs_grad(self) -> bool:
        return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in self[:4])

    @property
    def grouped(self) -> bool:
        return bool(self.query.shape[1] != self.key.shape[1])


def choose(call: Call) -> str:
    inputs, backends = call[:3], torch.backends.cuda
    if all(t.dim() == 4 and t.stride(-1) == 1 and t.numel() for t in inputs):
        order = [
            ("cudnn", _cudnn, _cudnn_comes_first() and backends.cudnn_sdp_enabled()),
            ("flash", _flash, backends.flash_sdp_enabled()),
            ("efficient", _efficient, backends.mem_efficient_sdp_enabled()),
        ]
        for name, accepts, enabled in order:
            if enabled and accepts(call):
                return name
    if not backends.math_sdp_enabled():
        if getattr(backends, "cudnn_sdp_enabled", bool)() and _cudnn(call):
            return "cudnn"
        raise RuntimeError("No available kernel. Aborting execution.")
    return "math"


def _cudnn_comes_first() -> bool:
    gpu_spec = machine.gpu_spec
    return (
        gpu_spec.vendor == "nvidia"
        and gpu_spec.capability[0] in (9, 10)
        and torch.__version__ >= CUDNN_FIRST_FROM
        and os.environ.get("TORCH_CUDNN_SDPA_DEPRIORITIZED") != "1"
    )


def _cudnn(call: Call) -> bool:
    sizes = call.query.shape[-1], call.value.shape[-1]
    strict = torch.are_deterministic_algorithms_enabled()
    return (
        call.query.dtype in HALF
        and machine.gpu_spec.capability >= (8, 0)
        and all(size % 8 == 0 for size in sizes)
        and (max(sizes) <= 128 or sizes == (192, 128))
        and call.key.shape[2] > 1
        and not (call.mask is not None and call.mask.requires_grad)
        and not (strict and not torch.is_deterministic_algorithms_warn_only_enabled())
    )


def _flash(call: Call) -> bool:
    size, capability = call.query.shape[-1], machine.gpu_spec.capability
    small_cache = (8, 6) <= capability <= (8, 9) or capability[0] == 12
    too_wide = 192 < size <= 224 or (size > 224 and call.dropout > 0)
    return (
        call.query.dtype in HALF
        and capability >= (8, 0)
        and call.mask is None
        and size == call.value.shape[-1] <= 256
        and not (call.causal and call.query.shape[2] != call.key.shape[2])
        and not (small_cache and too_wide and call.needs_grad)
    )


def _efficient(call: Call) -> bool:
    dtype, gpu_spec = call.query.dtype, machine.gpu_spec
    tensor_cores = gpu_spec.capability >= ((7, 0) if dtype in HALF else (8, 0))
    alignment = max(128 // (8 * dtype.itemsize) if tensor_cores else 1, 1)
    takes_groups = torch.__version__ >= EFFICIENT_GROUPS_FROM and gpu_spec.vendor == "nvidia"
    return (
        (
            dtype in (torch.float16, torch.float32)
            or (dtype in HALF and gpu_spec.capability >= (8, 0))
        )
        and all(t.shape[-1] % alignment == 0 for t in (call.query, call.value))
        and (takes_groups or not call.grouped)
        and (call.mask is None or call.mask.stride(-1) == 1)
    )
