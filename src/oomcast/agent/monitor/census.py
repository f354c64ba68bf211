"""Describes an out-of-memory error on a real GPU: what was asked for, and what was alive.

A real GPU keeps no record of what its tensors are for. So their kinds are inferred from the
traceback, and from the objects that Python's garbage collector can see.
"""

from __future__ import annotations

import collections
import gc
import re
from collections.abc import Iterator

import torch

from oomcast.agent import frames
from oomcast.agent.guard import nested
from oomcast.agent.guard.techniques.deferred import Deferred
from oomcast.common.capture.memory import TensorInfo
from oomcast.common.terms import Kind, Phase

_REQUEST = re.compile(r"Tried to allocate ([\d.]+) (GiB|MiB|KiB|bytes)")
_UNITS = {"GiB": 2**30, "MiB": 2**20, "KiB": 2**10, "bytes": 1}
# Words in the innermost lines of a traceback that show what the failed allocation was for.
_PURPOSES: dict[Kind, re.Pattern[str]] = {
    "logits": re.compile(r"logits|lm_head|cross_entropy|log_softmax"),
    "attention": re.compile(r"attn_weights|attention_scores|scaled_dot_product|causal_mask"),
}
_INNERMOST_LINES = 6
_MIN_ATTENTION_LENGTH = 256  # A smaller square tensor is not taken for attention scores.


def request(error: BaseException, phase: Phase, tokens: int) -> TensorInfo:
    """The size, kind and source line of the allocation that failed.

    `tokens` is the number of tokens in the batch, including its padding.
    """
    match = _REQUEST.search(str(error))
    size = int(float(match[1]) * _UNITS[match[2]]) if match else 0
    stack = frames.job_frames(error)
    source = " ".join(frame.line or "" for frame in stack[-_INNERMOST_LINES:])
    return TensorInfo(size, _purpose(size, source, phase, tokens), site=frames.failing_line(stack))


def _purpose(size: int, source: str, phase: Phase, tokens: int) -> Kind:
    if phase == "optimizer":
        return "optimizer"
    if phase == "setup":
        return "weights"
    logits = tokens * _vocabulary() if tokens else 0
    if logits and any(_is_about(size, logits * element_size) for element_size in (2, 4)):
        return "logits"
    return next((kind for kind, words in _PURPOSES.items() if words.search(source)), "activations")


def _is_about(reported: int, exact: int) -> bool:
    """Whether PyTorch's message could give `reported` for a request of `exact` bytes.

    The allocator rounds a large request up to 2 MiB, and its message keeps three digits. A size
    that is small beside that rounding proves nothing.
    """
    rounding = 0.01 * exact + 2 * _UNITS["MiB"]
    return -0.01 * exact <= reported - exact <= rounding and rounding < reported / 4


def _vocabulary() -> int:
    """The number of rows in the largest embedding table that is alive."""
    tables = (item for item in gc.get_objects() if issubclass(type(item), torch.nn.Embedding))
    return max((table.num_embeddings for table in tables), default=0)


def breakdown(device: int, allocated: int) -> dict[str, int]:
    """The bytes of each kind of tensor that is alive on a GPU.

    The part of `allocated` that Python cannot see was saved for backward, so it counts as
    activations. A forecast has its own figure for those, and passes 0.
    """
    sizes: collections.Counter[str] = collections.Counter()
    seen = {}  # It holds each storage, so that no id is used again.
    for kind, tensor in _tensors():
        tensor = getattr(tensor, "_local_tensor", tensor)  # FSDP 2's shard
        if tensor.is_cuda and tensor.device.index == device and tensor.layout == torch.strided:
            storage = tensor.untyped_storage()
            if id(storage) not in seen:
                seen[id(storage)] = storage
                sizes[kind] += storage.nbytes()
    sizes["activations"] += max(0, allocated - sum(sizes.values()))
    return {kind: size for kind, size in sizes.items() if size}


def _tensors() -> Iterator[tuple[Kind, torch.Tensor]]:
    """Each live tensor whose kind can be told, with that kind.

    The surest kinds come first, because a storage keeps the first kind that it is given.
    """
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
        elif tensor.dim() > 2 and tensor.shape[-1] == tensor.shape[-2] >= _MIN_ATTENTION_LENGTH:
            yield "attention", tensor
