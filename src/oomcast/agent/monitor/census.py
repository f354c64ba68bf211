"""What was alive on a real GPU when an allocation failed."""

from __future__ import annotations

import collections
import gc
import re
import traceback
from collections.abc import Iterator
from typing import Any

import torch

from oomcast.agent.guard import nested
from oomcast.agent.guard.techniques.deferred import Deferred
from oomcast.common.capture.memory import TensorInfo

_REQUEST = re.compile(r"Tried to allocate ([\d.]+) (GiB|MiB|KiB|bytes)")
_UNITS = {"GiB": 2**30, "MiB": 2**20, "KiB": 2**10, "bytes": 1}
# What a failed request was for, by words in the innermost lines of the traceback.
_PURPOSES = (
    ("logits", re.compile(r"logits|lm_head|cross_entropy|log_softmax")),
    ("attention", re.compile(r"attn_weights|attention_scores|scaled_dot_product|causal_mask")),
)
_INNERMOST = 6
_MIN_SCORES = 256  # positions


def request(error: BaseException, phase: str, tokens: int) -> TensorInfo:
    """`tokens` are those of the batch, with its padding."""
    match = _REQUEST.search(str(error))
    size = int(float(match[1]) * _UNITS[match[2]]) if match else 0
    frames = [f for f in traceback.extract_tb(error.__traceback__) if "oomcast" not in f.filename]
    lines = " ".join(frame.line or "" for frame in frames[-_INNERMOST:])
    kind = next((kind for kind, words in _PURPOSES if words.search(lines)), "activations")
    if tokens and any(_about(size, tokens * _vocabulary() * width) for width in (2, 4)):
        kind = "logits"
    site = next((f for f in reversed(frames) if "/torch/" not in f.filename), None)
    kind = "optimizer" if phase == "optimizer" else "weights" if phase == "setup" else kind
    return TensorInfo(size, kind, site=f"{site.filename}:{site.lineno}" if site else None)


def _about(size: int, exact: int) -> bool:
    """The allocator rounds a large request up to 2 MiB, and its message to three digits."""
    return -0.01 * exact <= size - exact <= 0.01 * exact + 2 * _UNITS["MiB"] < size / 4


def _vocabulary() -> int:
    tables = (item for item in gc.get_objects() if issubclass(type(item), torch.nn.Embedding))
    return max((table.num_embeddings for table in tables), default=0)


def breakdown(device: int, allocated: int) -> dict[str, int]:
    """What Python cannot see was saved for backward, and counts as activations. A forecast
    knows better, and gives 0 for `allocated`."""
    sizes: collections.Counter[str] = collections.Counter()
    seen = {}
    for kind, tensor in _tensors():
        tensor = getattr(tensor, "_local_tensor", tensor)  # FSDP 2's shard
        if tensor.is_cuda and tensor.device.index == device and tensor.layout == torch.strided:
            storage = tensor.untyped_storage()
            if id(storage) not in seen:
                seen[id(storage)] = storage
                sizes[kind] += storage.nbytes()
    sizes["activations"] += max(0, allocated - sum(sizes.values()))
    return {kind: size for kind, size in sizes.items() if size}


def _tensors() -> Iterator[tuple[str, Any]]:
    """The surest kinds come first, for the first kind given to a storage counts."""
    wanted = (torch.Tensor, torch.optim.Optimizer)
    found = [item for item in gc.get_objects() if issubclass(type(item), wanted)]
    weights = [item for item in found if issubclass(type(item), torch.nn.Parameter)]
    yield from (("weights", weight) for weight in weights)
    yield from (("gradients", weight.grad) for weight in weights if weight.grad is not None)
    for optimizer in (item for item in found if isinstance(item, torch.optim.Optimizer)):
        states = list(vars(optimizer).get("state", {}).values())
        yield from (("optimizer", tensor) for tensor in nested.tensors(states))
    vocabulary = _vocabulary()
    for tensor in (item for item in found if torch.is_tensor(item)):
        if isinstance(tensor, Deferred) or tensor.is_nested or tensor.dim() < 2:
            continue
        if tensor.shape[-1] == vocabulary:
            yield "logits", tensor
        elif tensor.dim() > 2 and tensor.shape[-1] == tensor.shape[-2] >= _MIN_SCORES:
            yield "attention", tensor
