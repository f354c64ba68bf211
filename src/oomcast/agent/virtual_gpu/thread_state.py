"""What each thread of the job is in the middle of."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from oomcast.agent.virtual_gpu import torch_private

HOST = -1  # in place of a GPU's index


class _ThreadState(threading.local):
    device = 0  # the current GPU
    call: tuple[Any, ...] | None = None  # the arguments of the torch function that Python called
    target: int | None = None  # where new tensors go, when Python has said so
    backward = False
    last = HOST  # where the last op ran
    modes_disabled = False
    in_kernel_wrapper = False  # values read now steer a kernel's wrapper, and not the job

    def __init__(self) -> None:
        self.streams: dict[int, int] = {}  # the current one of each GPU


tls = _ThreadState()


@contextlib.contextmanager
def setting(**values: Any) -> Iterator[None]:
    saved = {name: getattr(tls, name) for name in values}
    vars(tls).update(values)
    try:
        yield
    finally:
        vars(tls).update(saved)


def placing(gpu: int) -> contextlib.AbstractContextManager[None]:
    """Every tensor made within goes to this GPU, or to `HOST`, even if C++ makes it."""
    return setting(target=gpu)


@contextlib.contextmanager
def modes_disabled() -> Iterator[None]:
    """Plain CPU arithmetic, of which the virtual GPU knows nothing."""
    with (
        setting(modes_disabled=True),
        torch_private.without_function_mode(),
        torch_private.without_dispatch_mode(),
        torch_private.without_autocast(),
    ):
        yield
