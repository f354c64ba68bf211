"""Works out which device an operator runs on, and how much is known of its inputs."""

from __future__ import annotations

import torch

from oomcast.agent.virtual_gpu.dispatch import operators
from oomcast.agent.virtual_gpu.tensor.storage_info import KNOWN, StorageInfo, peek, tensors_in
from oomcast.agent.virtual_gpu.thread_state import HOST, tls
from oomcast.agent.virtual_gpu.torch_private import Arguments

CPU = torch.device("cpu")
OTHER_DEVICE = -2  # Stands for the meta device, or a real one that is neither CUDA nor the CPU.


class Inputs:
    """A summary of the tensors that one operator was given.

    `infos` has the `StorageInfo` of each of `tensors`, or None. `gpu` is the first GPU among them,
    or `HOST`, or `OTHER_DEVICE`. `trust` is the worst of theirs. `fake` says that any is fake, and
    `mixed` that they are on more than one device.
    """

    __slots__ = ("fake", "gpu", "infos", "mixed", "tensors", "trust")

    def __init__(self, args: Arguments, kwargs: dict[str, object]) -> None:
        self.tensors = tensors = tensors_in((*args, *kwargs.values()) if kwargs else args)
        self.infos: list[StorageInfo | None] = []
        gpu, trust = HOST, KNOWN
        fake = mixed = host = False
        for tensor in tensors:
            info = peek(tensor)
            self.infos.append(info)
            if info is None:
                if tensor.is_meta:
                    gpu = OTHER_DEVICE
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
        """Raise CUDA's error for tensors on different devices.

        Only tensors that Python passed count. C++ may have made others where we could not see which
        device they were meant for.
        """
        if name in operators.CROSS_DEVICE or tls.call is None or tls.in_kernel_wrapper:
            return
        passed = {id(peek(tensor)) for tensor in tensors_in(tls.call) if tensor.dim()}
        for tensor, info in zip(self.tensors, self.infos, strict=True):
            other = HOST if info is None else info.gpu
            if other != self.gpu and tensor.dim() and tensor.numel() and id(info) in passed:
                raise RuntimeError(
                    "Expected all tensors to be on the same device, but found at least two "
                    f"devices, cuda:{self.gpu} and {'cpu' if other == HOST else f'cuda:{other}'}!"
                )


def index_of(device: torch.device) -> int:
    """The index of the GPU that a device names, or `HOST`, or `OTHER_DEVICE`."""
    if device.type == "cuda":
        return tls.device if device.index is None else int(device.index)
    return HOST if device.type == "cpu" else OTHER_DEVICE


def destination(inputs: Inputs, device: torch.device | None) -> int:
    """The GPU for the result of an operator that names a device, or that has no input tensor.

    C++ believes that everything is on the CPU. So when it asks for "cpu", it means the device that
    Python asked for, or else that of the tensors it is working on.
    """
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
