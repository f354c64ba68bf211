"""Keeps a reward function from making a forecast slow, or ending it, over invented text.

Its scores change no shape, so they are invented too. It matters only if it uses the GPU, as one
that calls a model does. So it is called once, and again only if that call used the GPU.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import signal
import socket
import threading
import traceback
from collections.abc import Callable, Iterator, Sized
from types import FrameType
from typing import Any

import torch

from oomcast.agent import frames, patching, stand_ins
from oomcast.agent.observe.steps import tracker
from oomcast.agent.virtual_gpu.journal import ALLOCATE
from oomcast.agent.virtual_gpu.machine import machine
from oomcast.common import debug

MAX_SECONDS = 2  # of a call's own work. Importing a library or running a model is not counted.
TICK_SECONDS = 0.1
INTERRUPT = signal.SIGUSR2  # Reward functions use SIGALRM themselves, to limit a verifier's time.
_MODEL_WORK = ("importlib", "torch", "transformers", "huggingface_hub", "modelscope")
_calling = False


class _TooSlowError(BaseException):
    """Ends a reward function's call. It is no `Exception`, which such functions often catch."""


def stand_in_for(functions: list[Any]) -> None:
    """Replace each reward function in a trainer's list. Reward models stay as they are."""
    _watch_connections()
    for index, function in enumerate(functions):
        if not isinstance(function, (torch.nn.Module, _RewardFunction)):
            functions[index] = _never_awaited if _is_async(function) else _RewardFunction(function)


@functools.cache
def _watch_connections() -> None:
    patching.wrap(socket, "getaddrinfo")(_refuse_in_reward)
    patching.wrap(socket.socket, "connect")(_refuse_in_reward)


def _is_async(function: object) -> bool:
    return any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))


async def _never_awaited(*args: object, **kwargs: object) -> list[float]:
    """Stands for an asynchronous function, which is one that waits for a server or a sandbox."""
    return _scores(args, kwargs)


def _scores(args: tuple[object, ...], kwargs: dict[str, object]) -> list[float]:
    """Scores that differ within each group, or else a trainer may sample that group again."""
    completions = kwargs.get("completions", args[0] if args else ())
    assert isinstance(completions, Sized)
    return [float(index % 2) for index in range(len(completions))]


class _RewardFunction:
    """Stands in for one function."""

    def __init__(self, function: Callable[..., object]) -> None:
        stand_ins.look_like(self, function)
        self._function, self._matters = function, True
        self._name = getattr(function, "__name__", type(function).__name__)

    def __call__(self, *args: object, **kwargs: object) -> list[float]:
        tracker().enter("reward")
        if self._matters:
            start = len(machine.journal.events)
            self._try(args, kwargs)
            self._matters = any(code == ALLOCATE for code, _ in machine.journal.events[start:])
        return _scores(args, kwargs)

    def _try(self, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        try:
            with _restrained():
                self._function(*args, **kwargs)
        except _TooSlowError:
            machine.note("assumption", "slow_reward", function=self._name, seconds=MAX_SECONDS)
        except Exception as error:
            is_call_wrong = error.__traceback__ and not error.__traceback__.tb_next
            if is_call_wrong or isinstance(error, (torch.cuda.OutOfMemoryError, ImportError)):
                raise  # It would do so on any text.
            debug.caught(f"calling the reward function {self._name}", error)
            machine.note(
                "assumption", "reward_raised", function=self._name, error=type(error).__name__
            )


@contextlib.contextmanager
def _restrained() -> Iterator[None]:
    """Refuse connections in this block, and interrupt it when it has had its time."""
    global _calling
    ticks_left, done = MAX_SECONDS / TICK_SECONDS, threading.Event()

    def tick(number: int, frame: FrameType | None) -> None:
        nonlocal ticks_left
        if _calling and not _is_model_work(frame):
            ticks_left -= 1
            if ticks_left < 0:
                raise _TooSlowError

    def send_ticks(thread: int) -> None:
        while not done.wait(TICK_SECONDS):
            signal.pthread_kill(thread, INTERRUPT)

    clock = threading.Thread(target=send_ticks, args=(threading.get_ident(),), daemon=True)
    previous = signal.signal(INTERRUPT, tick)
    clock.start()
    _calling = True
    try:
        yield
    finally:
        _calling = False
        done.set()
        clock.join()
        signal.signal(INTERRUPT, previous)


def _is_model_work(frame: FrameType | None) -> bool:
    """Whether a reward function has called into a library that imports, loads or runs a model."""
    for each, _ in traceback.walk_stack(frame):
        module = frames.module_of(each)
        if module == __name__ and each.f_code.co_name == "_try":
            break
        if module.startswith(_MODEL_WORK):
            return True
    return False


def _refuse_in_reward(original: Callable[..., object], *args: object, **kwargs: object) -> object:
    """Keep invented text from being sent to a judge, which may charge for it."""
    if _calling and not _is_model_work(inspect.currentframe()):
        raise ConnectionRefusedError("A forecast lets no reward function make a connection.")
    return original(*args, **kwargs)
