"""Switches the function mode and the dispatch mode on, wherever the job's code runs.

PyTorch keeps modes for each thread, and suspends the function mode inside a torch function. So new
threads, backward passes and hooks on saved tensors each need help.
"""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch

from oomcast.agent import frames, patching, standby
from oomcast.agent.virtual_gpu import call_sites, torch_private
from oomcast.agent.virtual_gpu.cuda import generators
from oomcast.agent.virtual_gpu.dispatch import dispatch_mode, gradient_reuse, placement
from oomcast.agent.virtual_gpu.machine import machine
from oomcast.agent.virtual_gpu.tensor.storage_info import gpu_of
from oomcast.agent.virtual_gpu.thread_state import HOST, setting, tls

T = TypeVar("T")
_DATA_PACKAGES = ("torch.utils.data.", "datasets.")  # whose forks only prepare data


def install() -> None:
    gradient_reuse.calibrate()
    torch_private.wrap_autograd_engine(_Engine)
    patching.wrap(threading.Thread, "start")(_start_thread)
    patching.wrap(torch.autograd.graph.saved_tensors_hooks, "__init__")(_watch_packing)
    os.register_at_fork(before=generators.catch_up, after_in_child=_leave_in_child)
    _enter()


@contextlib.contextmanager
def host_only() -> Iterator[None]:
    """Switch both modes off, so that code that uses no GPU, such as a loader's, runs fast."""
    were_on = torch_private.has_function_mode(placement.mode)
    if were_on:
        generators.catch_up()
        _leave()
    try:
        yield
    finally:
        if were_on:
            _enter()


def _enter() -> None:
    torch_private.include_cuda_autocast(True)
    torch_private.push_function_mode(placement.mode)
    torch_private.push_dispatch_mode(dispatch_mode.mode)


def _leave() -> None:
    torch_private.pop_dispatch_mode()
    torch_private.pop_function_mode()


def _leave_in_child() -> None:
    """Switch the modes off in a forked child that will not use a GPU, so that it runs fast.

    A child cannot use CUDA if its parent has, and one that prepares data has no need to.
    """
    callers = [frames.module_of(frame) for frame, _ in traceback.walk_stack(sys._getframe())]
    if standby.__name__ in callers:  # This child goes on as the job itself.
        return
    unused = machine.initialized or any(name.startswith(_DATA_PACKAGES) for name in callers)
    if unused and torch_private.has_function_mode(placement.mode):
        _leave()


def _start_thread(original: Callable[..., T], thread: threading.Thread) -> T:
    run = thread.run

    def run_with_modes() -> None:
        _enter()
        try:
            run()
        finally:
            _leave()
            del thread.run

    thread.run = run_with_modes  # type: ignore[method-assign]
    return original(thread)


@contextlib.contextmanager
def _calling_back() -> Iterator[None]:
    """Put the function mode back on, for Python code that a torch function calls."""
    missing = not torch_private.has_function_mode(placement.mode)
    if missing:
        torch_private.push_function_mode(placement.mode)
    try:
        yield
    finally:
        if missing:
            torch_private.pop_function_mode()


def _watch_packing(
    original: Callable[..., None],
    hooks: torch.autograd.graph.saved_tensors_hooks,
    pack_hook: Callable[[torch.Tensor], object],
    unpack_hook: Callable[..., torch.Tensor],
) -> None:
    """Let a hook on saved tensors choose its own devices.

    A hook that offloads activations makes tensors on the host, in the middle of a GPU's operator.
    """

    def pack(tensor: torch.Tensor) -> object:
        with torch_private.with_function_mode(), _calling_back(), setting(target=None):
            return pack_hook(tensor)

    plain = tls.modes_disabled or getattr(pack_hook, "__module__", "") == "torch.utils.checkpoint"
    original(hooks, pack_hook if plain else pack, unpack_hook)


class _Engine:
    """Wraps autograd's engine, to mark the thread as being in backward and keep the modes on."""

    def __init__(self, engine: Any) -> None:
        self._engine = engine

    def __getattr__(self, name: str) -> object:
        return getattr(self._engine, name)

    def run_backward(self, roots: Sequence[object], *args: object, **kwargs: object) -> object:
        if tls.modes_disabled:
            return self._engine.run_backward(roots, *args, **kwargs)
        first = next((gpu_of(root) for root in roots if isinstance(root, torch.Tensor)), HOST)
        with _calling_back(), setting(backward=True, call=None, target=None, last=first):
            gradients = self._engine.run_backward(roots, *args, **kwargs)
        if not tls.backward:
            call_sites.forget_graph()
        return gradients
