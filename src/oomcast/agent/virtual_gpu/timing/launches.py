"""Puts kernels, copies and collectives on the clock, each on the stream that is current."""

from __future__ import annotations

import os
from collections.abc import Iterable

import torch

from oomcast.agent.virtual_gpu.machine import machine
from oomcast.agent.virtual_gpu.tensor import storage_info
from oomcast.agent.virtual_gpu.thread_state import HOST, modes_disabled, tls
from oomcast.agent.virtual_gpu.timing.clock import Queue
from oomcast.agent.virtual_gpu.timing.operators import size_of
from oomcast.agent.virtual_gpu.timing.rates import HOST_BANDWIDTH, Cost
from oomcast.common.terms import TimePart

# The other parts say more than the purpose of a kernel does, so they are kept.
_ORDINARY: tuple[TimePart, ...] = ("matmul", "attention", "elementwise")


def queue_of(gpu: int) -> Queue:
    return gpu, tls.streams.get(gpu, 0)


def kernel(gpu: int, cost: Cost) -> None:
    """Launch one operator."""
    part, duration, launches, _ = cost
    clock, journal = machine.clock, machine.journal
    clock.launch(launches)
    if not duration:
        return
    if part in _ORDINARY:
        if journal.module and tls.backward:
            part = "recomputation"
        elif journal.phase == "optimizer":
            part = "optimizer"
    clock.compute((gpu, tls.streams.get(gpu, 0)), part, duration)


def wait_for(gpu: int) -> None:
    """Make the host wait for a GPU's current stream, as reading one of its tensors does."""
    machine.wait_for(queue_of(gpu))


def on_host(traffic: int) -> None:
    """Let the CPU work through so many bytes. A node's ranks share its memory's bandwidth."""
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE") or 1)
    machine.clock.work_on_host(traffic * ranks // HOST_BANDWIDTH)


def native(values: Iterable[object], writes: float = 0) -> None:
    """Launch a kernel of which only the arguments are known, such as one of Triton's.

    It is taken to go once through each of its tensors, and then to write this share of them again.
    """
    with modes_disabled():
        tensors = storage_info.tensors_in(values)
        traffic = int(sum(map(size_of, tensors)) * (1 + writes))
        gpu = max(map(storage_info.gpu_of, tensors), default=HOST)
    if gpu == HOST:
        on_host(traffic)
    else:
        kernel(gpu, Cost("elementwise", machine.rates.memory(traffic)))


def copy(source: int, target: int, tensor: torch.Tensor, non_blocking: bool) -> None:
    """Copy a tensor from one device to another."""
    clock, rates, size = machine.clock, machine.rates, size_of(tensor)
    clock.launch()
    queues = [queue_of(gpu) for gpu in (source, target) if gpu != HOST]
    if len(queues) == 2:
        clock.transfer(queues, "communication", rates.peer_copy(size))
    else:
        end = clock.transfer(queues, "offload", rates.host_copy(size))
        if not non_blocking:
            clock.synchronize(end)
