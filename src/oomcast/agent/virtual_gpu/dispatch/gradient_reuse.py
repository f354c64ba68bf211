"""Under a dispatch mode, autograd adds gradients out of place. On CUDA it reuses the first one."""

from __future__ import annotations

import functools
from typing import Any

import torch

from oomcast.agent.virtual_gpu import torch_private
from oomcast.agent.virtual_gpu.dispatch.inputs import Inputs
from oomcast.agent.virtual_gpu.dispatch.plans import Plan
from oomcast.agent.virtual_gpu.tensor.storage_info import StorageInfo
from oomcast.agent.virtual_gpu.thread_state import tls

_sole: list[tuple[int, int]] = []


def donor(args: tuple[Any, ...], inputs: Inputs, plan: Plan) -> StorageInfo | None:
    """The tag of a first argument that nothing else holds, and that the result could overwrite."""
    first, info, layout = args[0], inputs.infos[0], plan.outputs[0]
    if not tls.backward or tls.call is not None or info is None or info.allocation is None:
        return None
    same = first.dtype is layout.dtype and first.shape == layout.shape
    if not same or info.allocation.size != layout.size or torch.is_grad_enabled():
        return None
    tensor, storage = torch_private.owners(first)
    return info if tensor <= _sole[0][0] and storage <= _sole[0][1] else None


class _Counter(torch_private.DispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.aten.add.Tensor:
            _sole.append(torch_private.owners(args[0]))
        return op(*args, **kwargs or {})


@functools.cache
def calibrate() -> None:
    """How many references a lone gradient has, which differs between versions of PyTorch."""
    leaf = torch.ones(1, requires_grad=True)
    with torch.enable_grad():
        total = (leaf * 2 + leaf * 3).sum()
    counter = _Counter()  # older versions free a mode that only their stack holds, then return it
    torch_private.push_dispatch_mode(counter)
    try:
        total.backward()
    finally:
        torch_private.pop_dispatch_mode()
