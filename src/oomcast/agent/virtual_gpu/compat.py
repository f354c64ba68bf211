"""What older releases of PyTorch need of the virtual GPU."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch.utils import _foreach_utils

from oomcast.agent import patching
from oomcast.agent.virtual_gpu import torch_private
from oomcast.agent.virtual_gpu.cuda import streams
from oomcast.agent.virtual_gpu.kernels import temporaries

GROUP = "_group_tensors_by_device_and_dtype"


def install() -> None:
    _register_streams()
    try:
        getattr(_foreach_utils, GROUP)([[torch.empty(0)]])
    except TypeError:
        patching.wrap(torch_private.C, GROUP)(_group_by_name)
    if not torch_private.has_kernel(torch.ops.aten._foreach_norm.Scalar, "Meta"):
        _shape_lists_one_by_one()


def _register_streams() -> None:
    """Importing dynamo used to assert that CUDA's streams and events are of these kinds."""
    bases = sys.modules.get("torch._streambase")
    for name, ours in (("_StreamBase", streams.Stream), ("_EventBase", streams.Event)):
        if register := getattr(getattr(bases, name, None), "register", None):
            register(ours)


def _group_by_name(original: Any, *args: Any, **kwargs: Any) -> Any:
    """The dtype in each key used to be given by its name."""
    groups = original(*args, **kwargs).items()
    return {(device, str(dtype).removeprefix("torch.")): group for (device, dtype), group in groups}


def _shape_lists_one_by_one() -> None:
    """The CPU's kernel for a list of tensors is a loop, which serves meta tensors too."""
    for name in filter(lambda name: name.startswith("_foreach_"), dir(torch)):
        packet = getattr(torch.ops.aten, name)
        for op in (getattr(packet, overload) for overload in packet.overloads()):
            if torch_private.has_kernel(op, "CPU") and not torch_private.has_kernel(op, "Meta"):
                temporaries.SHAPES[op] = torch_private.kernel(op, "CPU")
