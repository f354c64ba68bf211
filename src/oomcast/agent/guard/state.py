"""State that a pass reads or changes besides its gradients, so that the pass can be repeated."""

from __future__ import annotations

import contextlib
import random
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch

_ABSENT = object()
# cuBLAS, cuDNN and the driver allocate for themselves, and fail with a plain RuntimeError.
_OUT_OF_MEMORY = ("CUDA out of memory", "CUDA error: out of memory", "_STATUS_ALLOC_FAILED")


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.cuda.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and any(mark in str(error) for mark in _OUT_OF_MEMORY)


def discard_gradients(model: Any) -> None:
    for parameter in model.parameters():
        parameter.grad = None


class UnsuitableError(RuntimeError):
    """The job did something that a technique cannot keep exact. The step is redone without it."""

    def __init__(self, technique: str) -> None:
        super().__init__(f"oomcast cannot use its means '{technique}' on this job")
        self.technique = technique


class RandomState:
    """Every generator that dropout and augmentation draw from. Reading it does not synchronise."""

    def __init__(self, devices: Sequence[Any]) -> None:
        numpy = sys.modules.get("numpy")
        self._python = random.getstate()
        self._numpy = numpy.random.get_state() if numpy else None
        self._host = torch.get_rng_state()
        self._gpus = [(device, torch.cuda.get_rng_state(device)) for device in devices]

    def restore(self) -> None:
        random.setstate(self._python)
        if self._numpy is not None:
            sys.modules["numpy"].random.set_state(self._numpy)
        torch.set_rng_state(self._host)
        for device, state in self._gpus:
            torch.cuda.set_rng_state(state, device)


@contextlib.contextmanager
def no_graph() -> Iterator[None]:
    """Reentrant checkpointing would warn that such a pass gives no gradients."""
    with torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "None of the inputs have requires_grad")
        yield


def autocast_dtype(device: str) -> Any:
    """What autocast runs matrix products in on this type of device, or None when it is off."""
    if hasattr(torch, "get_autocast_dtype"):
        return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
    if device == "cpu":  # torch before 2.4
        return torch.get_autocast_cpu_dtype() if torch.is_autocast_cpu_enabled() else None
    return torch.get_autocast_gpu_dtype() if torch.is_autocast_enabled() else None


def autocast(device: str, dtype: Any) -> Any:
    return torch.autocast(device, dtype=dtype, enabled=dtype is not None)


@contextlib.contextmanager
def setting(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Sets an attribute of one object for a while, so that it pickles and copies as before."""
    attributes = vars(owner)
    before = attributes.get(name, _ABSENT)
    attributes[name] = value
    try:
        yield
    finally:
        if before is _ABSENT:
            attributes.pop(name, None)
        else:
            attributes[name] = before


@contextlib.contextmanager
def without_noise(model: Any) -> Iterator[None]:
    """Turns dropout off in training mode, on which checkpointing and auxiliary losses depend."""
    with contextlib.ExitStack() as stack:
        for module in model.modules():
            for name, value in list(vars(module).items()):
                if _is_noise(module, name, value):
                    stack.enter_context(setting(module, name, 0.0))
        yield


def _is_noise(module: Any, name: str, value: Any) -> bool:
    if name == "p":
        return "drop" in type(module).__name__.lower()
    return isinstance(value, float) and ("drop" in name or "noise" in name)


def batch_statistics(model: Any) -> list[Any]:
    """Modules whose output for one row depends on the other rows."""
    return [m for m in model.modules() if "BatchNorm" in type(m).__name__ and m.training]
