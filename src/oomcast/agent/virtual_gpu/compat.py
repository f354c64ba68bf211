"""Adapts the virtual GPU to older releases of PyTorch."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

import torch

from oomcast.agent.virtual_gpu import torch_private
from oomcast.agent.virtual_gpu.cuda import streams
from oomcast.agent.virtual_gpu.kernels import temporaries

T = TypeVar("T")


def install() -> None:
    # Importing dynamo used to assert that CUDA's streams and events have PyTorch's base classes.
    torch_private.register_stream_classes(streams.Stream, streams.Event)
    try:
        torch_private.check_tensor_grouping()
    except TypeError:
        torch_private.wrap_native("_group_tensors_by_device_and_dtype", _group_by_name)
    if not torch_private.has_kernel(torch_private.aten_foreach_norm.Scalar, "Meta"):
        _shape_lists_one_by_one()


def _group_by_name(
    original: Callable[..., dict[tuple[torch.device, torch.dtype], T]],
    *args: object,
    **kwargs: object,
) -> dict[tuple[torch.device, str], T]:
    """Group tensors under the name of each dtype, as older releases expect, not the dtype."""
    groups = original(*args, **kwargs).items()
    return {(device, str(dtype).removeprefix("torch.")): group for (device, dtype), group in groups}


def _shape_lists_one_by_one() -> None:
    """Give shapes to the `_foreach_` operators that have no meta kernel.

    The CPU's kernel for a list of tensors is a plain loop, so it works on meta tensors too.
    """
    for name in filter(lambda name: name.startswith("_foreach_"), dir(torch)):
        packet = getattr(torch.ops.aten, name)
        for op in (getattr(packet, overload) for overload in packet.overloads()):
            if torch_private.has_kernel(op, "CPU") and not torch_private.has_kernel(op, "Meta"):
                temporaries.SHAPES[op] = torch_private.kernel(op, "CPU")
