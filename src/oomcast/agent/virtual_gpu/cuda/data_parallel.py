"""Runs `nn.DataParallel`, by standing in for its copies between GPUs (`csrc/cuda/comm.cpp`)."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch.types import Device

from oomcast.agent import patching
from oomcast.agent.virtual_gpu import torch_private
from oomcast.agent.virtual_gpu.cuda.streams import device_index
from oomcast.agent.virtual_gpu.thread_state import setting

T = TypeVar("T")


def install() -> None:
    for name, function in _NATIVE_FUNCTIONS.items():
        torch_private.replace_native(name, function, create=True)
    patching.wrap(torch_private.Broadcast, "forward")(_remember_outputs)
    patching.wrap(torch_private.Broadcast, "backward")(_fill_gradients)
    patching.replace(torch.cuda.nccl, "is_available", lambda tensors: False)
    patching.replace(
        sys.modules["torch.nn.parallel.data_parallel"], "parallel_apply", _apply_in_turn
    )


def _remember_outputs(
    original: Callable[..., Sequence[torch.Tensor]], context: Any, *args: object
) -> Sequence[torch.Tensor]:
    """Broadcast weights, and keep what `_fill_gradients` needs to know of each replica."""
    outputs = original(context, *args)
    context.set_materialize_grads(False)
    context.outputs = [(output.shape, output.dtype, output.device) for output in outputs]
    return outputs


def _fill_gradients(original: Callable[..., T], context: Any, *gradients: torch.Tensor | None) -> T:
    """Make zeros for missing gradients, even of frozen weights, each on its replica's GPU.

    Autograd does this in a real run, but here it would not know which GPU.
    """
    filled = [
        torch.zeros(shape, dtype=dtype, device=device) if gradient is None else gradient
        for gradient, (shape, dtype, device) in zip(gradients, context.outputs, strict=True)
    ]
    return original(context, *filled)


def _broadcast_coalesced(
    tensors: Sequence[torch.Tensor], devices: Sequence[int], size: int
) -> list[list[torch.Tensor]]:
    """Copy tensors to each device, through flat buffers of about `size` bytes."""
    # For each device, its copy of each tensor by the original's id. The first has the originals.
    copies = [{id(tensor): tensor for tensor in tensors}]
    copies += [{} for _ in devices[1:]]
    for chunk in torch_private.take_tensors(tensors, size):
        flat = torch_private.flatten_tensors(chunk)
        for device, found in zip(devices[1:], copies[1:], strict=True):
            parts = torch_private.unflatten_tensors(flat.to(device), chunk)
            found.update({id(t): part.data for t, part in zip(chunk, parts, strict=True)})
    return [[found[id(tensor)] for tensor in tensors] for found in copies]


def _scatter(
    tensor: torch.Tensor,
    devices: Sequence[int],
    sizes: Sequence[int] | None,
    dim: int,
    streams: object,
) -> list[torch.Tensor]:
    chunks = tensor.split(list(sizes), dim) if sizes else tensor.chunk(len(devices), dim)
    return [chunk.to(device) for chunk, device in zip(chunks, devices, strict=False)]


def _gather(tensors: Sequence[torch.Tensor], dim: int, destination: int | None) -> torch.Tensor:
    sizes, shape = [tensor.shape[dim] for tensor in tensors], list(tensors[0].shape)
    shape[dim] = sum(sizes)
    device = "cpu" if destination == -1 else device_index(destination)
    result = torch.empty(shape, dtype=tensors[0].dtype, device=device)
    for part, tensor in zip(result.split(sizes, dim), tensors, strict=True):
        part.copy_(tensor)
    return result


def _apply_in_turn(
    modules: Sequence[torch.nn.Module],
    inputs: Sequence[Any],
    kwargs: Sequence[dict[str, object]] | None = None,
    devices: Sequence[Device] | None = None,
) -> list[object]:
    """Run the replicas one after another, where PyTorch uses a thread for each.

    Each GPU sees the same events as it would from threads, and their order is repeatable.
    """
    outputs = []
    for index, module in enumerate(modules):
        args = inputs[index] if isinstance(inputs[index], (list, tuple)) else (inputs[index],)
        with setting(device=device_index(devices[index] if devices else None)):
            outputs.append(module(*args, **(kwargs[index] if kwargs else {})))
    return outputs


# Our replacements for functions that `torch._C` has only in CUDA builds.
_NATIVE_FUNCTIONS: dict[str, Callable[..., object]] = {
    "_broadcast": lambda tensor, devices: [tensor.to(device) for device in devices],
    "_broadcast_coalesced": _broadcast_coalesced,
    "_scatter": _scatter,
    "_gather": _gather,
}
