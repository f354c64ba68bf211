"""Takes from the virtual GPU what one vLLM engine would: at its start, asleep and awake."""

from __future__ import annotations

import weakref
from collections.abc import Collection
from typing import Any

import torch

from oomcast.agent.virtual_gpu import thread_state
from oomcast.agent.virtual_gpu.dispatch import results
from oomcast.agent.virtual_gpu.machine import machine
from oomcast.agent.virtual_gpu.tensor import storage_info
from oomcast.agent.virtual_gpu.tensor.storage_info import StorageInfo
from oomcast.agent.virtual_gpu.vllm import budget, model, package
from oomcast.agent.virtual_gpu.vllm.budget import Budget, Options
from oomcast.common.allocator.core import UNCACHED
from oomcast.common.capture.engine import CACHE, FREE_CHECK, EngineBudget
from oomcast.common.catalog.settings import EXPANDABLE_SEGMENTS

WEIGHTS = "vllm.weights"
_BY_TAG = {"weights": WEIGHTS, "kv_cache": CACHE}  # the parts that sleep, as `wake_up` names them
ACCEPTS_EXPANDABLE_SEGMENTS = (0, 21)  # in sleep mode

running: weakref.WeakSet[Engine] = weakref.WeakSet()
started: list[EngineBudget] = []


def room_for_completion(prompt: int, wanted: int) -> int:
    """The tokens that can follow a prompt, since an engine stops at its `max_model_len`."""
    return max(min([wanted, *(engine.budget.max_length - prompt for engine in running)]), 1)


def take(gpu: int, name: str, size: int, stream: int = UNCACHED) -> StorageInfo:
    """Allocate one part of an engine. It is freed when the result is dropped."""
    with thread_state.setting(streams={gpu: stream}):
        info = storage_info.scratch(gpu, size, name)
    if info.allocation:
        info.allocation.kind, info.allocation.module = "engine", name
    return info


class Engine:
    """One rank of an engine, on the GPU that is current when it starts."""

    # What a library calls the share that it passes on, where it has scaled it. See `unsloth.py`.
    asked_share: float | None = None

    def __init__(self, config: Any, options: Options, gpu: int) -> None:
        self.options, self._gpu = options, gpu
        self._release = package.numbers_of(package.version())
        sizes = model.measure(config, options)
        self.budget = Budget(sizes, options, machine.gpu_spec, self._release)
        # A cache that is too small is forecast at the least size, to show what the rest needs.
        cache = max(self.budget.cache, self.budget.least_cache)
        self._sizes = {WEIGHTS: self.budget.weights, CACHE: cache}
        self._held: dict[str, StorageInfo] = {}
        self._report(config)
        self._start()
        running.add(self)

    def _start(self) -> None:
        expands = EXPANDABLE_SEGMENTS in machine.allocator_settings
        if self.options.enable_sleep_mode and self._release < ACCEPTS_EXPANDABLE_SEGMENTS:
            assert not expands, "vLLM's sleep mode cannot be used with expandable segments."
        results.open_workspace(self._gpu)
        if self.options.tensor_parallel_size > 1:  # It opens a communicator before it measures.
            self._hold("vllm.nccl", communicator_bytes())
        machine.empty_cache()
        if self._release >= budget.CHECKS_FREE_MEMORY:
            take(self._gpu, FREE_CHECK, self.budget.requested)
        self._hold("vllm.libraries", self.budget.libraries)
        self.wake_up()
        self._hold("vllm.graphs", self.budget.graphs)
        self.run()  # It warms up its sampler.

    def _hold(self, name: str, size: int) -> None:
        self._held[name] = take(self._gpu, name, size)

    def _report(self, config: Any) -> None:
        found = self.budget
        # On standby, Unsloth ignores the share that it was asked for.
        is_chosen = self.asked_share is not None and self.options.enable_sleep_mode
        share = found.share if is_chosen else self.asked_share or found.share
        record = EngineBudget(
            version=package.version(),
            share=share,
            bytes_per_share=round(found.requested / share),
            weights=found.weights,
            activations=found.activations,
            compiling=found.compiling,
            graphs=found.graphs,
            libraries=found.libraries,
            kv_cache=found.cache,
            kv_per_token=found.cache_per_token,
            least_kv_cache=found.least_cache,
            max_model_len=found.max_length,
            tensor_parallel=self.options.tensor_parallel_size,
            sleeps=self.options.enable_sleep_mode,
            share_is_set=not (self.options.kv_cache_memory_bytes or is_chosen),
        )
        started.append(record)
        machine.write(record)
        note = "vllm_assumed" if package.is_assumed() else "vllm"
        machine.note("assumption", note, version=record.version)
        if config.get_text_config() is not config:
            machine.note("assumption", "vllm_images")

    @property
    def is_sleeping(self) -> bool:
        return not self._held.keys() >= self._sizes.keys()

    def sleep(self) -> None:
        """At either level it leaves the GPU. Its graphs and its libraries' memory stay."""
        if self.options.enable_sleep_mode:
            for name in self._sizes:
                self._held.pop(name, None)
        machine.empty_cache()

    def wake_up(self, tags: Collection[str] | None = None) -> None:
        for tag, name in _BY_TAG.items():
            if name in self._sizes and name not in self._held and (not tags or tag in tags):
                self._hold(name, self._sizes[name])

    def run(self) -> None:
        """Allocate the activations of its largest batch, which come from PyTorch's allocator."""
        take(self._gpu, "vllm.activations", self.budget.activations, stream=0)

    def hand_over_weights(self) -> None:
        """Free the weights, for a model that shares them to take their place for good."""
        del self._sizes[WEIGHTS], self._held[WEIGHTS]


def communicator_bytes() -> int:
    """What one more NCCL communicator takes, outside PyTorch."""
    return machine.gpu_spec.distributed_overhead - machine.gpu_spec.overhead


def current_gpu(device: object = None) -> int:
    index = None if device in (None, "auto") else torch.device(str(device)).index
    return torch.cuda.current_device() if index is None else index
