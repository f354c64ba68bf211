"""What each thread of the job is in the middle of."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from oomcast.agent.virtual_gpu import torch_private

HOST = -1  # in place of a card's index


class _Here(threading.local):
    device = 0  # the current card
    call: tuple[Any, ...] | None = None  # the arguments of the torch function that Python called
    target: int | None = None  # where new tensors go, when Python has said so
    backward = False
    last = HOST  # where the last op ran
    unseen = False
    quiet = False  # values read now steer a kernel's wrapper, and not the job

    def __init__(self) -> None:
        self.streams: dict[int, int] = {}  # the current one of each card


here = _Here()


@contextlib.contextmanager
def setting(**values: Any) -> Iterator[None]:
    saved = {name: getattr(here, name) for name in values}
    vars(here).update(values)
    try:
        yield
    finally:
        vars(here).update(saved)


def placing(gpu: int) -> contextlib.AbstractContextManager[None]:
    """Every tensor made within goes to this card, or to `HOST`, even if C++ makes it."""
    return setting(target=gpu)


@contextlib.contextmanager
def unseen() -> Iterator[None]:
    """Plain CPU arithmetic, of which the virtual GPU knows nothing."""
    with (
        setting(unseen=True),
        torch_private.without_function_mode(),
        torch_private.without_dispatch_mode(),
        torch_private.without_autocast(),
    ):
        yield
