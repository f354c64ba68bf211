"""Describes a batch that the job has already moved to the virtual GPU."""

from __future__ import annotations

import torch

from oomcast.agent import pytree
from oomcast.agent.observe.batches import BatchInfo, describe
from oomcast.agent.virtual_gpu.tensor import storage_info


def describe_on_gpu(batch: object) -> BatchInfo:
    """Describe a batch that is on the virtual GPU, from CPU copies of its masks and labels.

    The copies are no part of the job, so call this inside `SpanRecorder.aside`.
    """
    return describe(pytree.map_tensors(batch, _readable))


def _readable(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.dim() != 2 or tensor.is_floating_point() or storage_info.is_fake(tensor):
        return tensor
    info = storage_info.info_of(tensor)
    return tensor.cpu() if info and info.trust == storage_info.KNOWN else tensor
