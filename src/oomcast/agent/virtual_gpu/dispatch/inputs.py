"""Where an op runs, and how much is known of what it reads."""

from __future__ import annotations

from typing import Any

import torch

from oomcast.agent.virtual_gpu.dispatch import operators
from oomcast.agent.virtual_gpu.tensor.storage_info import KNOWN, Tag, peek, tensors_in
from oomcast.agent.virtual_gpu.thread_state import HOST, here

CPU = torch.device("cpu")
ELSEWHERE = -2  # the meta device, or a real one that is not CUDA


class Inputs:
    __slots__ = ("gpu", "hollow", "mixed", "tags", "tensors", "trust")

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.tensors = tensors = tensors_in((*args, *kwargs.values()) if kwargs else args)
        self.tags: list[Tag | None] = []
        gpu, trust, hollow, mixed, host = HOST, KNOWN, False, False, False
        for tensor in tensors:
            tag = peek(tensor)
            self.tags.append(tag)
            if tag is None:
                if tensor.is_meta:
                    gpu = ELSEWHERE
                    break
                host = True
                continue
            if tag.gpu == HOST:
                host = True
            elif gpu == HOST:
                gpu = tag.gpu
            elif gpu != tag.gpu:
                mixed = True
            hollow = hollow or tag.hollow
            if tag.trust > trust:
                trust = tag.trust
        self.gpu, self.trust, self.hollow = gpu, trust, hollow
        self.mixed = mixed or (host and gpu >= 0)

    def refuse_mixed(self, name: str) -> None:
        """As CUDA does, but only for what Python passed: C++ may have made a tensor unseen."""
        if name in operators.CROSSING or here.call is None or here.quiet:
            return
        passed = {id(peek(tensor)) for tensor in tensors_in(here.call) if tensor.dim()}
        for tensor, tag in zip(self.tensors, self.tags, strict=True):
            other = HOST if tag is None else tag.gpu
            if other != self.gpu and tensor.dim() and tensor.numel() and id(tag) in passed:
                raise RuntimeError(
                    "Expected all tensors to be on the same device, but found at least two "
                    f"devices, cuda:{self.gpu} and {'cpu' if other == HOST else f'cuda:{other}'}!"
                )


def index_of(device: Any) -> int:
    if device.type == "cuda":
        return here.device if device.index is None else int(device.index)
    return HOST if device.type == "cpu" else ELSEWHERE


def destination(inputs: Inputs, device: Any) -> int:
    """C++ believes that everything is on the CPU, so its asking for "cpu" means "as before"."""
    if device is not None and device != CPU:
        return index_of(device)
    if here.target is not None and (device is not None or not inputs.tensors):
        return here.target
    if inputs.tensors:
        return inputs.gpu
    if here.call is None:
        return here.last if here.backward else HOST
    tags = map(peek, tensors_in(here.call))
    return next((tag.gpu for tag in tags if tag is not None and tag.gpu != HOST), HOST)
