"""Has a loader's workers send small tensors in their messages, and not through shared memory.

Sharing a tensor takes a file, a connection and a handshake. That is nothing beside a real step, but
it is most of a step that is skipped.
"""

from __future__ import annotations

from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from types import ModuleType
from typing import Any

import torch
from torch.multiprocessing.reductions import reduce_tensor

from oomcast.agent import patching
from oomcast.agent.virtual_gpu.tensor import storage_info
from oomcast.agent.virtual_gpu.thread_state import modes_disabled

MAX_SENT_BYTES = 2**18


def install() -> None:
    @patching.when_imported("torch.utils.data._utils.worker")
    def _(module: ModuleType) -> None:
        patching.wrap(module, "_worker_loop")(_work)


def _work(original: Callable[..., None], *args: object, **kwargs: object) -> None:
    ForkingPickler.register(torch.Tensor, _reduce)
    original(*args, **kwargs)


def _reduce(tensor: torch.Tensor) -> Any:
    is_plain = tensor.layout is torch.strided and not (tensor.requires_grad or tensor.is_quantized)
    if not (is_plain and tensor.is_cpu and storage_info.info_of(tensor) is None):
        return reduce_tensor(tensor)
    storage = tensor.untyped_storage()
    if not 0 < storage.nbytes() <= MAX_SENT_BYTES:
        return reduce_tensor(tensor)
    with modes_disabled():
        data = bytearray(torch.empty(0, dtype=torch.uint8).set_(storage).numpy())
    return _rebuild, (data, tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride())


def _rebuild(data: bytearray, dtype: torch.dtype, *layout: Any) -> torch.Tensor:
    with modes_disabled():
        storage = torch.frombuffer(data, dtype=torch.uint8).clone().untyped_storage()
        return torch.empty(0, dtype=dtype).set_(storage, *layout)
