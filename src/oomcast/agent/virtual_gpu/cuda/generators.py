"""Keeps the host's random generator where a real run's would be, so that batches shuffle alike.

Each GPU therefore has a generator of its own. Draws that we skip on the host, such as those that
initialise weights, are counted and made up for before the next real draw.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch.types import Device

from oomcast.agent import patching
from oomcast.agent.virtual_gpu import torch_private
from oomcast.agent.virtual_gpu.cuda.streams import device_index
from oomcast.agent.virtual_gpu.machine import machine
from oomcast.agent.virtual_gpu.thread_state import HOST, modes_disabled

T = TypeVar("T")

MAX_SKIPPED_DRAWS = 2**32  # Making up for more would take longer than the rest of a forecast.
NORMAL_BLOCK = 16  # The CPU fills a tensor with normal draws in blocks of this many.
_CHUNK = 2**20
_Generator = torch_private.NativeGenerator

_states: dict[int, torch.Tensor] = {}  # the state of each GPU's generator
_seed = 0
_skipped_draws = 0


@contextlib.contextmanager
def drawing_on(gpu: int) -> Iterator[None]:
    """Make random operators in this block draw from the generator of this GPU, or of `HOST`."""
    if gpu == HOST:
        catch_up()
        yield
        return
    host = torch.default_generator.get_state()
    torch.default_generator.set_state(_state(gpu))
    try:
        yield
    finally:
        _states[gpu] = torch.default_generator.get_state()
        torch.default_generator.set_state(host)


def skip_draws(name: str, tensor: torch.Tensor) -> None:
    """Count the 32-bit draws that the skipped operator `name` would take to fill this tensor."""
    global _skipped_draws
    count = tensor.numel()
    if name == "normal_" and count >= NORMAL_BLOCK and tensor.is_contiguous():
        if count % NORMAL_BLOCK:
            count += NORMAL_BLOCK  # The last, partial block is drawn again.
    elif name != "uniform_":
        lose_order()
    _skipped_draws += count * (2 if tensor.dtype is torch.float64 else 1)


def lose_order() -> None:
    """Record that the host's generator, and so the order of batches, may differ from a real run."""
    machine.order_known = False


def catch_up() -> None:
    """Advance the host's generator past the draws that were skipped."""
    global _skipped_draws
    draws, _skipped_draws = _skipped_draws, 0
    if draws > MAX_SKIPPED_DRAWS:
        lose_order()
    elif draws and machine.order_known:
        with modes_disabled():
            chunk = torch.empty(min(draws, _CHUNK), dtype=torch.uint8)
            for start in range(0, draws, _CHUNK):
                chunk[: draws - start].random_()


def _state(gpu: int) -> torch.Tensor:
    if gpu not in _states:
        _states[gpu] = _Generator().manual_seed(_seed).get_state()
    return _states[gpu]


def _seed_all(seed: int) -> None:
    """Seed every GPU's generator. `torch.manual_seed` calls this too."""
    global _seed
    _seed = int(seed)
    _states.clear()


def _reseeded(original: Callable[..., T], *args: object, **kwargs: object) -> T:
    """Set the host's generator. Its state is then known again, whatever was skipped before."""
    global _skipped_draws
    _skipped_draws = 0
    machine.order_known = True
    return original(*args, **kwargs)


def _catch_up_first(original: Callable[..., T], *args: object, **kwargs: object) -> T:
    catch_up()
    return original(*args, **kwargs)


def _set_state(state: torch.Tensor, device: Device = None) -> None:
    if state.numel() == _state(0).numel():  # A real GPU's, from a checkpoint, has another size.
        _states[device_index(device)] = state.clone()


class _AnyGenerator(type(_Generator)):  # type: ignore[misc]
    """Makes PyTorch's own generators count as instances of our `Generator`."""

    def __instancecheck__(cls, instance: object) -> bool:
        return issubclass(type(instance), _Generator)


class Generator(_Generator, metaclass=_AnyGenerator):
    """Stands in for `torch.Generator`, and makes a CPU generator whatever the device."""

    def __new__(cls, device: Device = "cpu") -> Any:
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
        patching.wrap(owner, "get_rng_state")(_catch_up_first)
