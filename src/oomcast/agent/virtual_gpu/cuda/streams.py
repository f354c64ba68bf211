"""CUDA's streams and events. Each stream has its own pools of memory, and its own time."""

from __future__ import annotations

import contextlib
import functools
import itertools
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch.types import Device

from oomcast.agent.virtual_gpu.machine import machine
from oomcast.agent.virtual_gpu.tensor.moves import as_device
from oomcast.agent.virtual_gpu.thread_state import tls
from oomcast.agent.virtual_gpu.timing.clock import Queue

_ids = itertools.count(1)


def device_index(device: Device = None) -> int:
    """The index of the GPU that a `device` argument names. None means the current one."""
    device = getattr(device, "idx", device)  # PyTorch also takes its `torch.cuda.device` context.
    index = device if device is None or isinstance(device, int) else as_device(device).index
    return tls.device if index is None else int(index)


class Stream:
    """Stands in for `torch.cuda.Stream`. Its id tells the allocator which pools to use."""

    def __init__(self, device: Device = None, priority: int = 0, **ids: int) -> None:
        self.device_index: int = ids.get("device_index", device_index(device))
        self.stream_id = self.cuda_stream = ids["stream_id"] if ids else next(_ids)
        self.device = as_device(self.device_index)
        self.device_type = 1  # CUDA, in c10's enum
        self.priority = priority
        self._entered: list[contextlib.AbstractContextManager[None]] = []

    def wait_event(self, event: Event) -> None:
        event.wait(self)

    def wait_stream(self, stream: Stream) -> None:
        machine.clock.hold(_queue(self), machine.clock.end_of(_queue(stream)))

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record(self)
        return event

    def query(self) -> bool:
        return True

    def is_capturing(self) -> bool:
        return False

    def synchronize(self) -> None:
        machine.wait_for(_queue(self))

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, -3

    def __enter__(self) -> Stream:
        self._entered.append(using(self))
        self._entered[-1].__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        self._entered.pop().__exit__(*error)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stream) and hash(self) == hash(other)

    def __hash__(self) -> int:
        return self.stream_id << 8 | self.device_index


class Event:
    """Stands in for `torch.cuda.Event`. It is complete as soon as it is recorded."""

    cuda_event = 0

    def __init__(self, *args: object, **kwargs: object) -> None:
        self._time = 0.0
        self._freed = 0  # `machine.shared_frees` when the event was recorded
        self._moment = 0  # on the machine's clock, at which its stream reaches it

    def record(self, stream: Stream | None = None) -> None:
        self._time, self._freed = time.monotonic(), machine.shared_frees
        self._moment = machine.clock.end_of(_queue(stream))

    def wait(self, stream: Stream | None = None) -> None:
        machine.clock.hold(_queue(stream), self._moment)

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        machine.synchronize(self._freed, self._moment)

    def elapsed_time(self, end: Event) -> float:
        return max(1000 * (end._time - self._time), 1e-3)


def _queue(stream: Stream | None) -> Queue:
    stream = stream or current()
    return stream.device_index, stream.stream_id


@functools.cache
def _stream(gpu: int, stream_id: int) -> Stream:
    return Stream(device_index=gpu, stream_id=stream_id)


def current(device: Device = None) -> Stream:
    gpu = device_index(device)
    return _stream(gpu, tls.streams.get(gpu, 0))


def default(device: Device = None) -> Stream:
    return _stream(device_index(device), 0)


def set_current(stream: Stream | None) -> None:
    if stream is not None:
        tls.device, tls.streams[stream.device_index] = stream.device_index, stream.stream_id


@contextlib.contextmanager
def using(stream: Stream) -> Iterator[None]:
    """Make a stream, and its GPU, current for the length of a block."""
    saved = tls.device, dict(tls.streams)
    set_current(stream)
    try:
        yield
    finally:
        tls.device, tls.streams = saved


def generic(native: type, ours: type) -> type:
    """A stand-in for `torch.Stream` or `torch.Event`: `ours` for CUDA, and `native` otherwise."""

    class Either(type):
        """The stand-in's metaclass, which builds and recognises instances of both classes."""

        def __call__(cls, device: Device = None, *args: object, **kwargs: object) -> object:
            if device is not None and torch.device(device).type != "cuda":
                return native(device, *args, **kwargs)
            return ours(device, *args, **kwargs)

        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, (native, ours))

    return Either(native.__name__, (), {})
