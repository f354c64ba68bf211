"""The virtual GPU's thread-local state, through which the two modes talk to each other."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

from oomcast.agent.virtual_gpu import torch_private

HOST = -1  # Stands for the CPU wherever a GPU's index is expected.


class _ThreadState(threading.local):
    """What one thread of the job is in the middle of."""

    device = 0  # the current GPU
    call: tuple[object, ...] | None = None  # the arguments of the torch function that is running
    target: int | None = None  # the GPU (or HOST) that Python has asked new tensors to go to
    backward = False  # A backward pass is running.
    last = HOST  # where the last operator ran
    modes_disabled = False  # Our own arithmetic is running, inside `modes_disabled()`.
    # A library's Python kernel is running. Values that it reads do not steer the job.
    in_kernel_wrapper = False

    def __init__(self) -> None:
        self.streams: dict[int, int] = {}  # the id of each GPU's current stream


tls = _ThreadState()


@contextlib.contextmanager
def setting(**values: object) -> Iterator[None]:
    """Set fields of `tls` for the length of a block."""
    saved = {name: getattr(tls, name) for name in values}
    vars(tls).update(values)
    try:
        yield
    finally:
        vars(tls).update(saved)


def placing(gpu: int) -> contextlib.AbstractContextManager[None]:
    """Put every tensor made in the block on this GPU, or on `HOST`, even if C++ makes it."""
    return setting(target=gpu)


@contextlib.contextmanager
def modes_disabled() -> Iterator[None]:
    """Run a block as plain CPU arithmetic, which the virtual GPU neither sees nor counts."""
    with (
        setting(modes_disabled=True),
        torch_private.without_function_mode(),
        torch_private.without_dispatch_mode(),
        torch_private.without_autocast(),
    ):
        yield
