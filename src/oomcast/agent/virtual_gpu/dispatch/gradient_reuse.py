"""Undoes a side effect of dispatch modes: autograd stops adding gradients in place.

On CUDA, the sum of two gradients overwrites the first if nothing else holds it. Under a mode the
sum is a new tensor, so we let it take over the first one's memory.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch

from oomcast.agent.virtual_gpu import torch_private
from oomcast.agent.virtual_gpu.dispatch.inputs import Inputs
from oomcast.agent.virtual_gpu.dispatch.plans import OpPlan
from oomcast.agent.virtual_gpu.tensor.storage_info import StorageInfo
from oomcast.agent.virtual_gpu.thread_state import tls
from oomcast.agent.virtual_gpu.torch_private import Arguments, OpOverload

# What `calibrate` measured: the references to a gradient that only autograd holds, and its storage.
_sole_owner_counts: list[tuple[int, int]] = []


def donor(args: Arguments, inputs: Inputs, plan: OpPlan) -> StorageInfo | None:
    """The `StorageInfo` of the first argument, if on CUDA the result would overwrite it."""
    first, info, layout = args[0], inputs.infos[0], plan.outputs[0]
    if not tls.backward or tls.call is not None or info is None or info.allocation is None:
        return None
    same = first.dtype is layout.dtype and first.shape == layout.shape
    if not same or info.allocation.size != layout.size or torch.is_grad_enabled():
        return None
    tensor, storage = torch_private.reference_counts(first)
    max_tensor, max_storage = _sole_owner_counts[0]
    return info if tensor <= max_tensor and storage <= max_storage else None


class _Counter(torch_private.DispatchMode):
    """Counts the references to the first gradient when autograd adds two."""

    def __torch_dispatch__(
        self,
        op: OpOverload,
        types: Sequence[type],
        args: Arguments = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        if op is torch.ops.aten.add.Tensor:
            _sole_owner_counts.append(torch_private.reference_counts(args[0]))
        return op(*args, **kwargs or {})


@functools.cache
def calibrate() -> None:
    """Measure how many references an unshared gradient has. It differs between releases."""
    leaf = torch.ones(1, requires_grad=True)
    with torch.enable_grad():
        total = (leaf * 2 + leaf * 3).sum()
    # Keep a reference: older releases free a mode that only their stack holds, and then return it.
    counter = _Counter()
    torch_private.push_dispatch_mode(counter)
    try:
        total.backward()
    finally:
        torch_private.pop_dispatch_mode()
