"""flash-attn needs a GPU even to be imported, so this module answers to its name."""

from __future__ import annotations

import importlib.machinery
import importlib.metadata
import sys
from collections.abc import Iterator
from typing import Any

import torch

from oomcast.agent import patching
from oomcast.agent.virtual_gpu import torch_private
from oomcast.agent.virtual_gpu.kernels import attention
from oomcast.agent.virtual_gpu.machine import machine

NAME, VERSION = "flash_attn", "2.8.3"


def install() -> None:
    if machine.compute:
        return
    sys.meta_path.insert(0, _Finder())

    @patching.when_imported("transformers.utils.import_utils")
    def _(module: Any) -> None:  # it may have listed what is installed before torch was imported
        getattr(module, "PACKAGE_DISTRIBUTION_MAPPING", {})[NAME] = ["flash-attn"]
        getattr(module.is_flash_attn_2_available, "cache_clear", bool)()


def flash_attn_func(
    q: Any,
    k: Any,
    v: Any,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Any = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Any = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Each is (batch, length, heads, size). Callers read these names to learn what is offered."""
    if machine.gpu_spec.capability < (8, 0):
        raise RuntimeError("FlashAttention only supports Ampere GPUs or newer.")
    if q.dtype not in (torch.float16, torch.bfloat16):
        raise RuntimeError("FlashAttention only support fp16 and bf16 data type")
    machine.note("assumption", "flash")
    machine.attention_kernels.add("flash")
    q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
    with torch_private.without_function_mode():
        result = attention.fused("flash", q, k, v, None, dropout_p, causal, softmax_scale)
    result = result.transpose(1, 2)
    return (result, None, None) if return_attn_probs else result


def flash_attn_varlen_func(
    q: Any,
    k: Any,
    v: Any,
    cu_seqlens_q: Any,
    cu_seqlens_k: Any,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Any = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Any = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Any = None,
) -> Any:
    """Each is (tokens, heads, size): in memory, one long row."""
    result = flash_attn_func(q[None], k[None], v[None], dropout_p).squeeze(0)
    return (result, None, None) if return_attn_probs else result


def _unpad_input(hidden: Any, mask: Any, unused_mask: Any = None) -> tuple[Any, ...]:
    lengths = mask.sum(-1, dtype=torch.int32)
    indices = mask.flatten().nonzero().flatten()
    ends = torch.nn.functional.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
    return hidden.flatten(0, 1)[indices], indices, ends, int(lengths.max()), lengths


def _pad_input(hidden: Any, indices: Any, batch: int, length: int) -> Any:
    padded = hidden.new_zeros(batch * length, *hidden.shape[1:])
    padded[indices] = hidden
    return padded.unflatten(0, (batch, length))


def _packed(function: Any, dim: int, parts: int) -> Any:
    """The forms that take q, k and v in one tensor, or k and v."""

    def call(*args: Any, **kwargs: Any) -> Any:
        tensors = (*args[: 3 - parts], *args[3 - parts].unbind(dim))
        lengths = () if function is flash_attn_func else (None, None, 0, 0)
        return function(*tensors, *lengths, return_attn_probs=kwargs.get("return_attn_probs"))

    return call


_KERNELS = {
    "flash_attn_func": flash_attn_func,
    "flash_attn_varlen_func": flash_attn_varlen_func,
    "flash_attn_qkvpacked_func": _packed(flash_attn_func, 2, 3),
    "flash_attn_kvpacked_func": _packed(flash_attn_func, 2, 2),
    "flash_attn_varlen_qkvpacked_func": _packed(flash_attn_varlen_func, 1, 3),
    "flash_attn_varlen_kvpacked_func": _packed(flash_attn_varlen_func, 1, 2),
    "flash_attn_with_kvcache": lambda q, k, v, *args, **kwargs: flash_attn_func(q, k, v),
}


def _rotate(source: Any, *args: Any, inplace: bool = False, **kwargs: Any) -> Any:
    return source if inplace else source.clone()  # the fused kernel saves nothing large


_MODULES: dict[str, dict[str, Any]] = {
    NAME: {**_KERNELS, "__version__": VERSION},
    f"{NAME}.flash_attn_interface": _KERNELS,
    f"{NAME}.bert_padding": {
        "index_first_axis": lambda tensor, indices: tensor[indices],
        "pad_input": _pad_input,
        "unpad_input": _unpad_input,
    },
    f"{NAME}.layers": {},
    f"{NAME}.layers.rotary": {"apply_rotary_emb": _rotate, "apply_rotary_emb_func": _rotate},
}


class _Distribution(importlib.metadata.Distribution):
    def read_text(self, filename: str) -> str | None:
        files = {"METADATA": f"Name: flash-attn\nVersion: {VERSION}\n", "top_level.txt": NAME}
        return files.get(filename)

    def locate_file(self, path: Any) -> Any:
        return path


class _Finder:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        loader: Any = self
        return (
            importlib.machinery.ModuleSpec(name, loader, is_package=True)
            if name in _MODULES
            else None
        )

    def create_module(self, spec: Any) -> None:
        return None

    def exec_module(self, module: Any) -> None:
        vars(module).update(_MODULES[module.__name__])

    def find_distributions(self, context: Any) -> Iterator[_Distribution]:
        if (context.name or NAME).replace("-", "_") == NAME:
            yield _Distribution()
