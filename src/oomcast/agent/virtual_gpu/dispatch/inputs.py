"""Where an op runs, and how much is known of what it reads."""

from __future__ import annotations

from typing import Any

import torch

from oomcast.agent.virtual_gpu.dispatch import operators
from oomcast.agent.virtual_gpu.tensor.storage_info import KNOWN, StorageInfo, peek, tensors_in
from oomcast.agent.virtual_gpu.thread_state import HOST, tls

CPU = torch.device("cpu")
ELSEWHERE = -2  # the meta device, or a real one that is not CUDA


class Inputs:
    __slots__ = ("fake", "gpu", "infos", "mixed", "tensors", "trust")

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.tensors = tensors = tensors_in((*args, *kwargs.values()) if kwargs else args)
        self.infos: list[StorageInfo | None] = []
        gpu, trust, fake, mixed, host = HOST, KNOWN, False, False, False
        for tensor in tensors:
            info = peek(tensor)
            self.infos.append(info)
            if info is None:
                if tensor.is_meta:
                    gpu = ELSEWHERE
                    break
                host = True
                continue
            if info.gpu == HOST:
                host = True
            elif gpu == HOST:
                gpu = info.gpu
            elif gpu != info.gpu:
                mixed = True
            fake = fake or info.fake
            if info.trust > trust:
                trust = info.trust
        self.gpu, self.trust, self.fake = gpu, trust, fake
        self.mixed = mixed or (host and gpu >= 0)

    def refuse_mixed(self, name: str) -> None:
        """As CUDA does, but only for what Python passed: C++ may have made a tensor unseen."""
        if name in operators.CROSSING or tls.call is None or tls.in_kernel_wrapper:
            return
        passed = {id(peek(tensor)) for tensor in tensors_in(tls.call) if tensor.dim()}
        for tensor, info in zip(self.tensors, self.infos, strict=True):
            other = HOST if info is None else info.gpu
            if other != self.gpu and tensor.dim() and tensor.numel() and id(info) in passed:
                raise RuntimeError(
                    "Expected all tensors to be on the same device, but found at least two "
                    f"devices, cuda:{self.gpu} and {'cpu' if other == HOST else f'cuda:{other}'}!"
                )


def index_of(device: Any) -> int:
    if device.type == "cuda":
        return tls.device if device.index is None else int(device.index)
    return HOST if device.type == "cpu" else ELSEWHERE


def destination(inputs: Inputs, device: Any) -> int:
    """C++ believes that everything is on the CPU, so its asking for "cpu" means "as before"."""
    if device is not None and device != CPU:
        return index_of(device)
    if tls.target is not None and (device is not None or not inputs.tensors):
        return tls.target
    if inputs.tensors:
        return inputs.gpu
    if tls.call is None:
        return tls.last if tls.backward else HOST
    infos = map(peek, tensors_in(tls.call))
    return next((info.gpu for info in infos if info is not None and info.gpu != HOST), HOST)
