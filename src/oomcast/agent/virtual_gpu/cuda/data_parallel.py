"""The native copies between GPUs that `nn.DataParallel` is built on (`csrc/cuda/comm.cpp`)."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch._utils import _flatten_dense_tensors, _take_tensors, _unflatten_dense_tensors
from torch.nn.parallel._functions import Broadcast

from oomcast.agent import patching
from oomcast.agent.virtual_gpu import torch_private
from oomcast.agent.virtual_gpu.cuda.streams import device_index
from oomcast.agent.virtual_gpu.thread_state import setting


def install() -> None:
    natives = {
        "_broadcast": lambda tensor, devices: [tensor.to(device) for device in devices],
        "_broadcast_coalesced": _broadcast_coalesced,
        "_scatter": _scatter,
        "_gather": _gather,
    }
    for name, function in natives.items():
        patching.replace(torch_private.C, name, function, create=True)
    patching.wrap(Broadcast, "forward")(_remember_outputs)
    patching.wrap(Broadcast, "backward")(_fill_gradients)
    patching.replace(torch.cuda.nccl, "is_available", lambda tensors: False)
    patching.replace(sys.modules["torch.nn.parallel.data_parallel"], "parallel_apply", _in_turn)


def _remember_outputs(original: Any, context: Any, *args: Any) -> Any:
    outputs = original(context, *args)
    context.set_materialize_grads(False)
    context.outputs = [(output.shape, output.dtype, output.device) for output in outputs]
    return outputs


def _fill_gradients(original: Any, context: Any, *gradients: Any) -> Any:
    """Autograd makes zeros even for frozen weights, each on the GPU of its replica."""
    filled = [
        torch.zeros(shape, dtype=dtype, device=device) if gradient is None else gradient
        for gradient, (shape, dtype, device) in zip(gradients, context.outputs, strict=True)
    ]
    return original(context, *filled)


def _broadcast_coalesced(tensors: Sequence[Any], devices: Sequence[int], size: int) -> list[Any]:
    copies: list[dict[int, Any]] = [{id(t): t for t in tensors}, *({} for _ in devices[1:])]
    for chunk in _take_tensors(tensors, size):
        flat = _flatten_dense_tensors(chunk)
        for device, found in zip(devices[1:], copies[1:], strict=True):
            parts = _unflatten_dense_tensors(flat.to(device), chunk)
            found.update({id(t): part.data for t, part in zip(chunk, parts, strict=True)})
    return [[found[id(tensor)] for tensor in tensors] for found in copies]


def _scatter(tensor: Any, devices: Sequence[int], sizes: Any, dim: int, streams: Any) -> list[Any]:
    chunks = tensor.split(list(sizes), dim) if sizes else tensor.chunk(len(devices), dim)
    return [chunk.to(device) for chunk, device in zip(chunks, devices, strict=False)]


def _gather(tensors: Sequence[Any], dim: int, destination: int | None) -> Any:
    sizes, shape = [tensor.shape[dim] for tensor in tensors], list(tensors[0].shape)
    shape[dim] = sum(sizes)
    device = "cpu" if destination == -1 else device_index(destination)
    result = torch.empty(shape, dtype=tensors[0].dtype, device=device)
    for part, tensor in zip(result.split(sizes, dim), tensors, strict=True):
        part.copy_(tensor)
    return result


def _in_turn(modules: Any, inputs: Any, kwargs: Any = None, devices: Any = None) -> list[Any]:
    """Each GPU's events are as they would be from threads, and in a repeatable order."""
    outputs = []
    for index, module in enumerate(modules):
        args = inputs[index] if isinstance(inputs[index], (list, tuple)) else (inputs[index],)
        with setting(device=device_index(devices[index] if devices else None)):
            outputs.append(module(*args, **(kwargs[index] if kwargs else {})))
    return outputs
