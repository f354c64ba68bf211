"""Keeps both modes on wherever the job's code runs: in threads, and in backward."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator
from typing import Any

import torch

from oomcast import patching
from oomcast.virtual import dispatch, donation, generators, internals, placement
from oomcast.virtual.tags import gpu_of
from oomcast.virtual.thread import HOST, here, setting


def install() -> None:
    donation.calibrate()
    variable = torch.autograd.Variable
    patching.replace(variable, "_execution_engine", _Engine(variable._execution_engine))
    patching.wrap(threading.Thread, "start")(_start_thread)
    os.register_at_fork(before=generators.pay, after_in_child=_leave_in_child)
    _enter()


@contextlib.contextmanager
def host_only() -> Iterator[None]:
    """Run code that uses no card, such as a data loader's, at full speed."""
    generators.pay()
    _leave()
    try:
        yield
    finally:
        _enter()


def _enter() -> None:
    internals.include_cuda_autocast(True)
    internals.push_function_mode(placement.mode)
    internals.push_dispatch_mode(dispatch.mode)


def _leave() -> None:
    internals.pop_dispatch_mode()
    internals.pop_function_mode()


def _leave_in_child() -> None:
    """A forked process, such as a loader's worker, cannot use CUDA either."""
    if internals.has_function_mode(placement.mode):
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


class _Engine:
    """The function mode is off within the call that starts backward, but its hooks need it."""

    def __init__(self, engine: Any) -> None:
        self._engine = engine

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def run_backward(self, roots: Any, *args: Any, **kwargs: Any) -> Any:
        if here.unseen:
            return self._engine.run_backward(roots, *args, **kwargs)
        missing = not internals.has_function_mode(placement.mode)
        first = next((gpu_of(root) for root in roots if isinstance(root, torch.Tensor)), HOST)
        if missing:
            internals.push_function_mode(placement.mode)
        try:
            with setting(backward=True, call=None, target=None, last=first):
                return self._engine.run_backward(roots, *args, **kwargs)
        finally:
            if missing:
                internals.pop_function_mode()
