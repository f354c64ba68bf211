"""The virtual GPUs: what they are, and what has been asked of their allocators."""

from __future__ import annotations

import collections
import os
import threading
from collections.abc import Callable
from typing import Any

import torch

from oomcast.agent.virtual_gpu import journal as events
from oomcast.agent.virtual_gpu import oom_message
from oomcast.agent.virtual_gpu.journal import Allocation, Journal, Site
from oomcast.common.allocator import Allocator, OutOfMemory, Settings, settings_text
from oomcast.common.capture.file import Writer
from oomcast.common.capture.job import Note
from oomcast.common.capture.request import Request
from oomcast.common.catalog.gpus import GpuSpec
from oomcast.common.errors import InputError
from oomcast.common.messages.text import text

ENDLESS = 2**46  # the capacity of a GPU whose limit only replay applies


class Machine:
    """The journal is for replay. The allocators here answer the job's own questions."""

    gpu_spec: GpuSpec

    def __init__(self) -> None:
        self.journal = Journal()
        self.count = 0
        self.compute = False  # do all arithmetic for real
        self.enforce = False  # raise OutOfMemoryError at the limit
        self.before_allocate: Callable[[Allocation], None] | None = None
        self.allocator_settings = ""
        self.attention_kernels: set[str] = set()
        self.order_known = True  # the host's random generator is where a real run's would be
        self.fractions: dict[int, float] = {}
        self._memory_limit: int | None = None
        self._writer: Writer | None = None
        self._allocators: dict[int, Allocator] = {}
        self._deferred: list[Callable[[], None]] = []
        self._noted: set[tuple[str, Site | None]] = set()
        # A free can come from the garbage collector at any moment, even inside the allocator.
        self._freed: collections.deque[tuple[Allocator, Any]] = collections.deque()
        self._lock = threading.RLock()
        self._configured = self._shared = False
        self._lent: set[Allocation] = set()  # in use on a second stream
        self.lent_and_freed = 0

    def start(self, request: Request, writer: Writer | None) -> None:
        assert request.gpu_spec is not None
        self.gpu_spec, self._writer, self._memory_limit = (
            request.gpu_spec,
            writer,
            request.memory_limit,
        )
        self.compute, self.enforce = request.compute, request.compute or request.guard
        self.count = _count_gpus(request.gpus)

    @property
    def overhead(self) -> int:
        alone = int(os.environ.get("WORLD_SIZE", "1")) <= 1
        return self.gpu_spec.overhead if alone else self.gpu_spec.distributed_overhead

    @property
    def initialized(self) -> bool:
        return bool(self._allocators)

    def when_initialized(self, function: Callable[[], None]) -> None:
        if self.initialized:
            function()
        else:
            self._deferred.append(function)

    def limit(self, gpu: int) -> int | None:
        """The cap on reserved memory that a memory fraction sets."""
        caps = [int(self.fractions[gpu] * self.gpu_spec.capacity)] if gpu in self.fractions else []
        return min([*caps, self._memory_limit] if self._memory_limit else caps, default=None)

    def allocator(self, gpu: int) -> Allocator:
        with self._lock:
            while self._freed:
                allocator, block = self._freed.popleft()
                allocator.give(block)
            return self._allocators.get(gpu) or self._open(gpu)

    def allocate(self, allocation: Allocation) -> Any:
        """Returns the block that `free` needs."""
        block = None
        if allocation.size:
            if self.before_allocate:
                self.before_allocate(allocation)
            with self._lock:
                allocator = self.allocator(allocation.gpu)
                try:
                    block = allocator.take(allocation.size, allocation.stream)
                except OutOfMemory as error:
                    raise self._out_of_memory(allocation, error.requested) from None
        self.journal.events.append((events.ALLOCATE, allocation))
        return block

    def free(self, allocation: Allocation, block: Any) -> None:
        self.journal.events.append((events.FREE, allocation))
        if allocation in self._lent:
            self._lent.remove(allocation)
            self.lent_and_freed += 1
        if block is not None:
            self._freed.append((self._allocators[allocation.gpu], block))

    def record_stream(self, allocation: Allocation, stream: int) -> None:
        if stream != allocation.stream:
            self._shared = True
            self._lent.add(allocation)
            self.journal.events.append((events.RECORD_STREAM, (allocation, stream)))

    def synchronize(self, since: int | None = None) -> None:
        """An event waits only for what was freed before it: `since` is `lent_and_freed` then."""
        if self._shared:  # until then it changes nothing
            later = 0 if since is None else self.lent_and_freed - since
            self.journal.events.append((events.SYNCHRONIZE, later or None))

    def empty_cache(self) -> None:
        if self._allocators:
            self.journal.events.append((events.EMPTY_CACHE, None))
        for gpu in list(self._allocators):
            self.allocator(gpu).empty_cache()

    def set_fraction(self, gpu: int, fraction: float) -> None:
        allocator = self.allocator(gpu)
        self.fractions[gpu] = fraction
        self.journal.events.append((events.SET_FRACTION, (gpu, fraction)))
        if self.enforce:
            allocator.set_limit(self.limit(gpu))

    def configure(self, settings: str) -> None:
        try:
            parsed = Settings.parse(settings)
        except InputError as error:  # PyTorch would refuse it too, so the fault is the job's
            raise ValueError(str(error)) from None
        self.allocator_settings, self._configured = settings, True
        self.journal.events.append((events.CONFIGURE, settings))
        for allocator in self._allocators.values():
            allocator.configure(parsed)

    def note(self, kind: str, name: str, site: Site | None = None, **values: Any) -> None:
        """Say something once for each line."""
        if self._writer and (name, site) not in self._noted:
            self._noted.add((name, site))
            where = f"{site[0]}:{site[1]}" if site else None
            self._writer.write(Note(kind, text(f"virtual.{name}", **values), where))

    def write(self, record: Any) -> None:
        if self._writer:
            self._writer.write(record)

    def _open(self, gpu: int) -> Allocator:
        if not 0 <= gpu < self.count:
            raise RuntimeError(f"CUDA error: invalid device ordinal (GPU {gpu} of {self.count})")
        if not self._configured:  # as late as CUDA reads it: frameworks set it themselves
            self.configure(settings_text(os.environ))
        settings = Settings.parse(self.allocator_settings)
        if settings.per_process_memory_fraction < 1:
            self.fractions[gpu] = settings.per_process_memory_fraction
        if self.enforce:
            allocator = Allocator(settings, self.gpu_spec.capacity - self.overhead, self.limit(gpu))
        else:
            allocator = Allocator(settings, ENDLESS)
        allocator.streams_keep_up = True
        self._allocators[gpu] = allocator
        while self._deferred:
            self._deferred.pop(0)()
        return allocator

    def _out_of_memory(self, allocation: Allocation, requested: int) -> BaseException:
        gpu = allocation.gpu
        message = oom_message.message(
            gpu, requested, self._allocators[gpu], self.gpu_spec.capacity, self.overhead
        )
        error: BaseException = torch.cuda.OutOfMemoryError(message)
        vars(error)["allocation"] = allocation
        return error


def _count_gpus(asked: int | None) -> int:
    """A rank sees the GPUs of its node. Otherwise `--gpu` counts, then the visible ones."""
    visible = [name for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if name]
    if ranks := os.environ.get("OOMCAST_GPUS") or os.environ.get("LOCAL_WORLD_SIZE"):
        return max(int(ranks), len(visible))
    return min(asked or len(visible) or 1, len(visible) or 127)


machine = Machine()
