"""Random generators. The host's must end up where a real run's would, or batches shuffle wrongly.

So each GPU has a generator of its own, and draws that were skipped on the host, such as for
initialising weights, are a debt that is paid before the next real draw.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from oomcast.agent import patching
from oomcast.agent.virtual_gpu import torch_private
from oomcast.agent.virtual_gpu.cuda.streams import device_index
from oomcast.agent.virtual_gpu.machine import machine
from oomcast.agent.virtual_gpu.thread_state import HOST, modes_disabled

MAX_DEBT = 2**32  # draws; paying more would take longer than the rest of a forecast
_CHUNK = 2**20
_Generator = torch_private.C.Generator

_states: dict[int, Any] = {}
_seed = 0
_debt = 0


@contextlib.contextmanager
def drawing_on(gpu: int) -> Iterator[None]:
    if gpu == HOST:
        pay()
        yield
        return
    host = torch.default_generator.get_state()
    torch.default_generator.set_state(_state(gpu))
    try:
        yield
    finally:
        _states[gpu] = torch.default_generator.get_state()
        torch.default_generator.set_state(host)


def owe(name: str, tensor: Any) -> None:
    """Count the 32-bit draws that this op would have taken from the host's generator."""
    global _debt
    count = tensor.numel()
    if name == "normal_" and count >= 16 and tensor.is_contiguous():
        count += 16 if count % 16 else 0  # the last, partial block is drawn again
    elif name != "uniform_":
        lose_order()
    _debt += count * (2 if tensor.dtype is torch.float64 else 1)


def lose_order() -> None:
    machine.order_known = False


def pay() -> None:
    global _debt
    debt, _debt = _debt, 0
    if debt > MAX_DEBT:
        lose_order()
    elif debt and machine.order_known:
        with modes_disabled():
            chunk = torch.empty(min(debt, _CHUNK), dtype=torch.uint8)
            for start in range(0, debt, _CHUNK):
                chunk[: debt - start].random_()


def _state(gpu: int) -> Any:
    if gpu not in _states:
        _states[gpu] = _Generator().manual_seed(_seed).get_state()
    return _states[gpu]


def _seed_all(seed: int) -> None:
    """`torch.manual_seed` calls this too."""
    global _seed
    _seed = int(seed)
    _states.clear()


def _reseeded(original: Any, *args: Any, **kwargs: Any) -> Any:
    global _debt
    _debt, machine.order_known = 0, True
    return original(*args, **kwargs)


def _paid(original: Any, *args: Any, **kwargs: Any) -> Any:
    pay()
    return original(*args, **kwargs)


def _set_state(state: Any, device: Any = None) -> None:
    if state.numel() == _state(0).numel():  # a real GPU's, from a checkpoint, has another form
        _states[device_index(device)] = state.clone()


class _AnyGenerator(type(_Generator)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: Any) -> bool:
        return issubclass(type(instance), _Generator)


class Generator(_Generator, metaclass=_AnyGenerator):  # type: ignore[misc, valid-type]
    def __new__(cls, device: Any = "cpu") -> Any:
        return _Generator()


def install() -> None:
    functions = {
        "manual_seed": _seed_all,
        "manual_seed_all": _seed_all,
        "seed": lambda: None,
        "seed_all": lambda: None,
        "initial_seed": lambda: _seed,
        "get_rng_state": lambda device=None: _state(device_index(device)).clone(),
        "set_rng_state": _set_state,
    }
    for owner in (torch.cuda, torch.cuda.random):
        for name, function in functions.items():
            patching.replace(owner, name, function)
    per_device = tuple(_Generator() for _ in range(machine.count))
    patching.replace(torch.cuda, "default_generators", per_device)
    patching.replace(torch, "Generator", Generator)
    for owner in (torch, torch.random):
        patching.wrap(owner, "manual_seed")(_reseeded)
        patching.wrap(owner, "set_rng_state")(_reseeded)
        patching.wrap(owner, "get_rng_state")(_paid)
