"""The virtual machine's GPUs: what they are, and what the job has allocated on them."""

from __future__ import annotations

import collections
import os
import threading
from collections.abc import Callable
from typing import Any, Literal

import torch

from oomcast.agent import language, standby
from oomcast.agent.virtual_gpu import journal as events
from oomcast.agent.virtual_gpu.journal import Allocation, Journal, Site, format_site
from oomcast.agent.virtual_gpu.timing.clock import Clock, Queue
from oomcast.agent.virtual_gpu.timing.rates import Rates
from oomcast.common.allocator import Allocator, OutOfMemory, Settings, settings_text
from oomcast.common.allocator.blocks import Block
from oomcast.common.allocator.settings import ignored_text
from oomcast.common.capture.file import Writer
from oomcast.common.capture.job import Note
from oomcast.common.capture.request import Request
from oomcast.common.catalog.gpus import GpuSpec
from oomcast.common.errors import InputError
from oomcast.common.messages.text import text
from oomcast.common.terms import Phase

UNLIMITED = 2**46  # A GPU's capacity in a forecast, where only the replay applies the real one.
MAX_GPUS = 127  # PyTorch keeps a device's index in a signed byte.


class Machine:
    """The state that all of the virtual GPU shares. There is one, called `machine`.

    Every allocation goes to two places. The journal gets it for the replay, which decides whether
    the job fits. A model of PyTorch's allocator, one for each GPU, gets it to answer the job's own
    questions, such as `torch.cuda.memory_allocated()`.
    """

    _gpu_spec: GpuSpec
    rates: Rates

    def __init__(self) -> None:
        self.journal = Journal()
        self.clock = Clock()
        self.count = 0  # how many GPUs the job sees
        self.compute = False  # Compute mode: all arithmetic is really done, and nothing is fake.
        self.enforce = False  # Raise `OutOfMemoryError` at the GPU's capacity.
        self.installs_flash_attn = False  # as in `Request`
        self.before_allocate: Callable[[Allocation], None] | None = None  # for tests of the guard
        self.on_out_of_memory: Callable[[], None] | None = None  # before that error is raised
        # Is called when a GPU reserves more memory, beyond half of what it may.
        self.on_crowded: Callable[[], None] | None = None
        self.allocator_settings = ""  # as in PYTORCH_CUDA_ALLOC_CONF
        self.reported_usage = False  # The job has been told of memory that it had reserved.
        self.attention_kernels: set[str] = set()  # those that the job has used
        self.order_known = True  # The host's random generator is where a real run's would be.
        self.fractions: dict[int, float] = {}  # the memory fraction of each GPU that has one
        self.shared_frees = 0  # counts the frees of blocks that a second stream had used
        self.failed_assert = ""  # the device-side assert that has ended the CUDA context, if any
        self.weights_version = 0  # see `weights_changed`
        self._misled_in: set[Phase] = set()  # see `note_misled`
        self._memory_limit: int | None = None
        self._writer: Writer | None = None
        self._allocators: dict[int, Allocator] = {}
        self._deferred: list[Callable[[], None]] = []
        self._noted: set[tuple[str, Site | None]] = set()
        # The garbage collector can free a tensor at any moment, even inside the allocator. So
        # freed blocks wait here until the allocator is next used.
        self._freed: collections.deque[tuple[Allocator, Block]] = collections.deque()
        self._lock = threading.RLock()
        self._configured = False
        self._shared = False  # Some block has been used on a second stream.
        self._on_two_streams: set[Allocation] = set()

    def start(self, request: Request, writer: Writer | None) -> None:
        self.choose_gpu(request)
        self._writer = writer
        self.compute = request.compute
        self.installs_flash_attn = request.installs_flash_attn
        self.enforce = request.compute or request.guard
        self.count = _count_gpus(request.gpus)

    def choose_gpu(self, request: Request) -> None:
        """Take the GPU of a request. It can be changed until it is first used."""
        assert request.gpu_spec is not None
        self._gpu_spec, self.rates = request.gpu_spec, Rates(request.gpu_spec)
        self._memory_limit = request.memory_limit

    @property
    def gpu_spec(self) -> GpuSpec:
        standby.gpu_was_read = True
        return self._gpu_spec

    @property
    def overhead(self) -> int:
        """The bytes of each GPU that are outside PyTorch's allocator, such as CUDA's context."""
        return self.gpu_spec.overhead_for(int(os.environ.get("WORLD_SIZE", "1")))

    @property
    def initialized(self) -> bool:
        return bool(self._allocators)

    def when_initialized(self, function: Callable[[], None]) -> None:
        """Call `function` when a GPU is first used, or now if one has been."""
        if self.initialized:
            function()
        else:
            self._deferred.append(function)

    def limit(self, gpu: int) -> int | None:
        """The cap on reserved memory, from a memory fraction or the request, if there is one."""
        caps = [int(self.fractions[gpu] * self.gpu_spec.capacity)] if gpu in self.fractions else []
        if self._memory_limit:
            caps.append(self._memory_limit)
        return min(caps, default=None)

    def enforce_limit(self, enforce: bool) -> None:
        """Begin or cease to raise `OutOfMemoryError` at each GPU's capacity."""
        self.enforce = enforce
        for gpu in list(self._allocators):
            allocator = self.allocator(gpu)
            allocator.capacity = self.gpu_spec.capacity - self.overhead if enforce else UNLIMITED
            allocator.set_limit(self.limit(gpu) if enforce else None)
            if enforce and allocator.reserved > self._room(gpu):
                allocator.empty_cache()

    def _room(self, gpu: int) -> int:
        """The most that PyTorch may reserve on a GPU."""
        return min(self.gpu_spec.capacity - self.overhead, self.limit(gpu) or UNLIMITED)

    def allocator(self, gpu: int) -> Allocator:
        """A GPU's allocator, brought up to date with every free so far."""
        with self._lock:
            return self._caught_up(gpu)

    def _caught_up(self, gpu: int) -> Allocator:
        while self._freed:
            allocator, block = self._freed.popleft()
            allocator.give(block)
        return self._allocators.get(gpu) or self._open(gpu)

    def allocate(self, allocation: Allocation) -> Block | None:
        """Take memory and write that in the journal. Returns the block to pass to `free`."""
        block = None
        if self.failed_assert:
            self.refuse_if_failed()
        if allocation.size:
            if self.before_allocate:
                self.before_allocate(allocation)
            with self._lock:
                allocator = self._caught_up(allocation.gpu)
                reserved = allocator.reserved
                try:
                    block = allocator.take(allocation.size, allocation.stream)
                except OutOfMemory as error:
                    if self.on_out_of_memory:
                        self.empty_cache()  # The allocator has, and a replay must do the same.
                        self.on_out_of_memory()
                    raise self._out_of_memory(allocation, error.requested) from None
            grew = allocator.reserved > reserved
            if grew and self.on_crowded and 2 * allocator.reserved > self._room(allocation.gpu):
                self.on_crowded()
        self.journal.events.append((events.ALLOCATE, allocation))
        return block

    def free(self, allocation: Allocation, block: Block | None) -> None:
        self.journal.events.append((events.FREE, allocation))
        if allocation in self._on_two_streams:
            self._on_two_streams.remove(allocation)
            self.shared_frees += 1
        if block is not None:
            self._freed.append((self._allocators[allocation.gpu], block))

    def record_stream(self, allocation: Allocation, stream: int) -> None:
        """Note that another stream uses this block, as `Tensor.record_stream` does."""
        if stream != allocation.stream:
            self._shared = True
            self._on_two_streams.add(allocation)
            self.journal.events.append((events.RECORD_STREAM, (allocation, stream)))

    def synchronize(self, since: int | None = None, until: int | None = None) -> None:
        """Note that the host waited for the GPU.

        Waiting for a CUDA event covers only what was freed before the event was recorded. For that,
        pass the value that `shared_frees` had then. `until` is the moment that it waits for.
        """
        self.refuse_if_failed()
        self.clock.synchronize(until)
        self._note_wait(since)

    def wait_for(self, queue: Queue) -> None:
        """Note that the host waited for one stream."""
        self.refuse_if_failed()
        self.clock.wait_for(queue)
        self._note_wait(None)

    def _note_wait(self, since: int | None) -> None:
        if self._shared:  # With a single stream, waiting changes nothing.
            later = 0 if since is None else self.shared_frees - since
            self.journal.events.append((events.SYNCHRONIZE, later or None))

    def empty_cache(self) -> None:
        self.refuse_if_failed()
        if self._allocators:
            self.clock.synchronize()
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
        """Apply allocator settings, written as in PYTORCH_CUDA_ALLOC_CONF."""
        standby.copy_now()
        try:
            parsed = Settings.parse(settings)
        except InputError as error:  # PyTorch would refuse it too, so the fault is the job's
            raise ValueError(language.render(error.message)) from None
        if parsed.backend != "native":
            self.note("assumption", "allocator_backend", backend=parsed.backend)
        self.allocator_settings, self._configured = settings, True
        self.journal.events.append((events.CONFIGURE, settings))
        for allocator in self._allocators.values():
            allocator.configure(parsed)

    def note(
        self,
        kind: Literal["assumption", "guess"],
        name: str,
        site: Site | None = None,
        **values: Any,
    ) -> None:
        """Tell the user what had to be assumed or guessed, once for each line of their code.

        `name` is a message in common/messages/virtual.py. A guess makes the verdict unknown.
        """
        if kind == "guess":
            self._misled_in.add("setup")
        if self._writer and (name, site) not in self._noted:
            self._noted.add((name, site))
            where = format_site(site)
            self._writer.write(Note(kind, text(f"virtual.{name}", **values), where))

    def write(self, record: object) -> None:
        """Append a record to the capture, if there is one."""
        if self._writer:
            self._writer.write(record)

    def weights_changed(self, *_: object) -> None:
        """Note that a weight may have been added, replaced, freed, frozen or unfrozen."""
        self.weights_version += 1

    def note_misled(self) -> None:
        """Note that the job has got a made-up value in a form that no longer shows it.

        From then on, what it does in this phase may not be what a real run does. After one in the
        set-up, that holds in every phase.
        """
        self._misled_in.add(self.journal.phase)

    @property
    def may_be_misled(self) -> bool:
        return not self._misled_in.isdisjoint(("setup", self.journal.phase))

    def fail_assert(self, what: str) -> RuntimeError:
        """End the CUDA context, and return the error that this and every later use of it raises.

        A real GPU reports it a little later, unless CUDA_LAUNCH_BLOCKING is set.
        """
        self.failed_assert = what
        kind: type[RuntimeError] = getattr(torch, "AcceleratorError", RuntimeError)  # from 2.8
        return kind(f"CUDA error: device-side assert triggered ({what})")

    def refuse_if_failed(self) -> None:
        if self.failed_assert:
            raise self.fail_assert(self.failed_assert)

    def invalid_ordinal(self, gpu: int) -> RuntimeError:
        """The error that CUDA raises for a GPU that does not exist."""
        return RuntimeError(f"CUDA error: invalid device ordinal (GPU {gpu} of {self.count})")

    def _open(self, gpu: int) -> Allocator:
        """Make a GPU's allocator, on its first use."""
        if not 0 <= gpu < self.count:
            raise self.invalid_ordinal(gpu)
        standby.copy_now()
        if not self._configured:  # Read as late as CUDA reads it, since frameworks set it too.
            variables = dict(os.environ)  # a copy, since the job's own look at these is watched
            self.configure(settings_text(variables, torch.__version__))
            if ignored := ignored_text(variables, torch.__version__):
                self.write(Note("finding", text("findings.allocator_variable", options=ignored)))
        settings = Settings.parse(self.allocator_settings)
        if settings.per_process_memory_fraction < 1:
            self.fractions[gpu] = settings.per_process_memory_fraction
        if self.enforce:
            allocator = Allocator(settings, self.gpu_spec.capacity - self.overhead, self.limit(gpu))
        else:
            allocator = Allocator(settings, UNLIMITED)
        allocator.streams_keep_up = True
        self._allocators[gpu] = allocator
        while self._deferred:
            self._deferred.pop(0)()
        return allocator

    def _out_of_memory(self, allocation: Allocation, requested: int) -> BaseException:
        """PyTorch's error, in the exact words that scripts and `explain` look for."""
        allocator, capacity = self._allocators[allocation.gpu], self.gpu_spec.capacity
        used = allocator.reserved + self.overhead
        allowed = f"{_size(allocator.limit)} allowed; " if allocator.limit else ""
        error: BaseException = torch.cuda.OutOfMemoryError(
            f"CUDA out of memory. Tried to allocate {_size(requested)}. "
            f"GPU {allocation.gpu} has a total capacity of {_size(capacity)} "
            f"of which {_size(max(capacity - used, 0))} is free. "
            f"Including non-PyTorch memory, this process has {_size(used)} memory in use. {allowed}"
            f"Of the allocated memory {_size(allocator.allocated)} is allocated by PyTorch, and "
            f"{_size(allocator.reserved - allocator.allocated)} is reserved by PyTorch "
            "but unallocated."
        )
        vars(error)["allocation"] = allocation
        return error


def _size(size: int) -> str:
    """A number of bytes, written as in PyTorch's error message."""
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if size > scale:
            return f"{size / scale:.2f} {unit}"
    return f"{size} bytes"


def _count_gpus(asked: int | None) -> int:
    """How many GPUs the job sees.

    A rank sees all the GPUs of its node. A single process sees as many as `--gpu` asked for, or
    else as many as CUDA_VISIBLE_DEVICES lists, and never more than it lists.
    """
    visible = [name for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if name]
    if ranks := os.environ.get("OOMCAST_GPUS") or os.environ.get("LOCAL_WORLD_SIZE"):
        return max(int(ranks), len(visible))
    return min(asked or len(visible) or 1, len(visible) or MAX_GPUS)


machine = Machine()
