"""Keeps both modes on wherever the job's code runs: in threads, and in backward."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator
from typing import Any

import torch

from oomcast.agent import patching
from oomcast.agent.virtual_gpu import call_sites, torch_private
from oomcast.agent.virtual_gpu.cuda import generators
from oomcast.agent.virtual_gpu.dispatch import dispatch_mode, gradient_reuse, placement
from oomcast.agent.virtual_gpu.tensor.storage_info import gpu_of
from oomcast.agent.virtual_gpu.thread_state import HOST, setting, tls


def install() -> None:
    gradient_reuse.calibrate()
    variable = torch.autograd.Variable
    patching.replace(variable, "_execution_engine", _Engine(variable._execution_engine))
    patching.wrap(threading.Thread, "start")(_start_thread)
    patching.wrap(torch.autograd.graph.saved_tensors_hooks, "__init__")(_watch_packing)
    os.register_at_fork(before=generators.pay, after_in_child=_leave_in_child)
    _enter()


@contextlib.contextmanager
def host_only() -> Iterator[None]:
    """Run code that uses no GPU, such as a data loader's, at full speed."""
    generators.pay()
    _leave()
    try:
        yield
    finally:
        _enter()


def _enter() -> None:
    torch_private.include_cuda_autocast(True)
    torch_private.push_function_mode(placement.mode)
    torch_private.push_dispatch_mode(dispatch_mode.mode)


def _leave() -> None:
    torch_private.pop_dispatch_mode()
    torch_private.pop_function_mode()


def _leave_in_child() -> None:
    """A forked process, such as a loader's worker, cannot use CUDA either."""
    if torch_private.has_function_mode(placement.mode):
        _leave()


def _start_thread(original: Any, thread: Any) -> Any:
    run = thread.run

    def run_with_modes() -> None:
        _enter()
        try:
            run()
        finally:
            _leave()
            del thread.run

    thread.run = run_with_modes
    return original(thread)


@contextlib.contextmanager
def _calling_back() -> Iterator[None]:
    """The function mode is off within a torch function, but Python that this calls needs it."""
    missing = not torch_private.has_function_mode(placement.mode)
    if missing:
        torch_private.push_function_mode(placement.mode)
    try:
        yield
    finally:
        if missing:
            torch_private.pop_function_mode()


def _watch_packing(original: Any, hooks: Any, pack_hook: Any, unpack_hook: Any) -> None:
    """A hook that offloads activations makes tensors on the host, in the middle of a GPU's op."""

    def pack(tensor: Any) -> Any:
        with torch_private.with_function_mode(), _calling_back(), setting(target=None):
            return pack_hook(tensor)

    plain = tls.modes_disabled or getattr(pack_hook, "__module__", "") == "torch.utils.checkpoint"
    original(hooks, pack_hook if plain else pack, unpack_hook)


class _Engine:
    def __init__(self, engine: Any) -> None:
        self._engine = engine

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def run_backward(self, roots: Any, *args: Any, **kwargs: Any) -> Any:
        if tls.modes_disabled:
            return self._engine.run_backward(roots, *args, **kwargs)
        first = next((gpu_of(root) for root in roots if isinstance(root, torch.Tensor)), HOST)
        with _calling_back(), setting(backward=True, call=None, target=None, last=first):
            gradients = self._engine.run_backward(roots, *args, **kwargs)
        if not tls.backward:
            call_sites.forget_graph()
        return gradients
