"""Answers `torch.cuda` and `torch.accelerator` from the virtual GPUs."""

from __future__ import annotations

import collections
import contextlib
import types
from collections.abc import Callable

import torch
from torch.types import Device

from oomcast.agent import patching
from oomcast.agent.virtual_gpu import torch_private
from oomcast.agent.virtual_gpu.cuda import streams
from oomcast.agent.virtual_gpu.cuda.streams import device_index
from oomcast.agent.virtual_gpu.machine import machine
from oomcast.agent.virtual_gpu.thread_state import tls
from oomcast.common.allocator import Allocator

# What a CPU build of PyTorch is made to report.
CUDA_VERSION = "12.8"
NCCL_VERSION = (2, 27, 5)


def install() -> None:
    for name, value in _cuda_functions().items():
        patching.replace(torch.cuda, name, value, create=True)
        for module in (torch.cuda.memory, torch.cuda.streams, torch.cuda.graphs, torch.cuda.random):
            if hasattr(module, name):
                patching.replace(module, name, value)
    for name, function in _native_functions().items():
        torch_private.replace_native(name, function, create=True)
    torch_private.replace_native("_has_mps", False, create=True)
    for name in ("range_push", "range_pop", "range_start", "range_end", "mark"):
        patching.replace(torch.cuda.nvtx, name, _nothing)
    patching.replace(torch.cuda.nccl, "version", lambda: NCCL_VERSION)
    patching.wrap(torch.autograd.profiler.profile, "__init__")(_profile_the_host)
    for name, ours in (("Stream", streams.Stream), ("Event", streams.Event)):
        if hasattr(torch, name):
            patching.replace(torch, name, streams.generic(getattr(torch, name), ours))
    if machine.gpu_spec.vendor == "nvidia" and torch.version.cuda is None:
        patching.replace(torch.version, "cuda", CUDA_VERSION)


def _nothing(*args: object, **kwargs: object) -> None:
    return None


def _profile_the_host(original: Callable[..., None], *args: object, **kwargs: object) -> None:
    """Start a profiler without CUDA's events, or it would print a stack trace for each operator."""
    original(*args, **{k: v for k, v in kwargs.items() if k not in ("use_device", "use_cuda")})


def _properties(device: Device = None) -> types.SimpleNamespace:
    """`torch.cuda.get_device_properties`."""
    gpu_spec, index = machine.gpu_spec, device_index(device)
    if not 0 <= index < machine.count:
        raise AssertionError("Invalid device id")
    return types.SimpleNamespace(
        name=gpu_spec.name if gpu_spec.vendor == "amd" else f"NVIDIA {gpu_spec.name}",
        total_memory=gpu_spec.capacity,
        major=gpu_spec.capability[0],
        minor=gpu_spec.capability[1],
        multi_processor_count=gpu_spec.multiprocessors,
        max_threads_per_multi_processor=2048,
        regs_per_multiprocessor=65536,
        shared_memory_per_multiprocessor=102400,
        shared_memory_per_block_optin=101376,
        warp_size=32,
        is_integrated=0,
        is_multi_gpu_board=0,
        gcnArchName=gpu_spec.name,
        uuid=f"00000000-0000-0000-0000-{index:012}",
    )


def _set_device(index: int) -> int:
    """Make a GPU current and return the previous one. A negative index changes nothing."""
    previous = tls.device
    if index >= machine.count:
        raise machine.invalid_ordinal(index)
    if index >= 0:
        tls.device = index
    return previous if index >= 0 else -1


def _reported(gpu: int) -> Allocator:
    """A GPU's allocator, for figures that the job is about to be told."""
    allocator = machine.allocator(gpu)
    machine.reported_usage |= allocator.peak_reserved > 0
    return allocator


def _stats(device: int) -> dict[str, object]:
    """The nested form of `torch.cuda.memory_stats`. Figures that we do not keep are 0."""
    allocator = _reported(device)

    def pools(current: int, peak: int) -> dict[str, dict[str, int]]:
        figures = {"current": current, "peak": peak, "allocated": 0, "freed": 0}
        return {"all": figures, "large_pool": figures, "small_pool": dict.fromkeys(figures, 0)}

    used = pools(allocator.allocated, allocator.peak_allocated)
    counts = "allocation segment active inactive_split inactive_split_bytes"
    return {
        **dict.fromkeys(("allocated_bytes", "active_bytes", "requested_bytes"), used),
        **dict.fromkeys(counts.split(), pools(0, 0)),
        **dict.fromkeys(("oversize_allocations", "oversize_segments"), pools(0, 0)["all"]),
        "reserved_bytes": pools(allocator.reserved, allocator.peak_reserved),
        "num_alloc_retries": allocator.retries,
        "num_ooms": 0,
        "max_split_size": -1,
    }


def _free_and_total(device: Device = None) -> tuple[int, int]:
    machine.refuse_if_failed()
    used = _reported(device_index(device)).reserved + machine.overhead
    return max(machine.gpu_spec.capacity - used, 0), machine.gpu_spec.capacity


def _set_fraction(share: float, device: int) -> None:
    _visit(device)
    machine.set_fraction(device, share)


def _configure(settings: str) -> None:
    machine.configure(settings)


def _visit(device: int) -> None:
    """Up to torch 2.9, reading or setting a GPU's memory fraction leaves that GPU current."""
    if torch.__version__ < "2.10":
        _set_device(device)


def _fraction(device: int) -> float:
    _visit(device)
    limit = machine.limit(device)
    return limit / machine.gpu_spec.capacity if limit else 1.0


def _supports_bfloat16(including_emulation: bool = True) -> bool:
    emulates = including_emulation and torch.__version__ >= "2.3"
    return bool(machine.gpu_spec.capability >= (8, 0) or emulates)


def _cuda_functions() -> dict[str, object]:
    """Our replacements for names in `torch.cuda`."""
    return {
        "is_available": lambda: True,
        "is_initialized": lambda: machine.initialized,
        "_lazy_call": lambda function, **_: machine.when_initialized(function),
        "_initialized": True,
        "_lazy_init": _nothing,
        "init": _nothing,
        "ipc_collect": _nothing,
        "device_count": lambda: machine.count,
        "get_device_properties": _properties,
        "get_arch_list": lambda: ["sm_{}{}".format(*machine.gpu_spec.capability)],
        "is_bf16_supported": _supports_bfloat16,
        "is_current_stream_capturing": lambda: False,
        "can_device_access_peer": lambda device, peer: True,
        "_exchange_device": _set_device,
        "_maybe_exchange_device": _set_device,
        "mem_get_info": _free_and_total,
        "memory_snapshot": lambda *args, **kwargs: [],
        "_record_memory_history": _nothing,
        "_snapshot": lambda *args, **kwargs: {"segments": [], "device_traces": []},
        "list_gpu_processes": lambda device=None: "",
        "utilization": lambda device=None: 0,
        "Stream": streams.Stream,
        "Event": streams.Event,
        "current_stream": streams.current,
        "default_stream": streams.default,
        "set_stream": streams.set_current,
        "stream": lambda stream: streams.using(stream) if stream else contextlib.nullcontext(),
    }


def _native_functions() -> dict[str, Callable[..., object]]:
    """Our replacements for functions of `torch._C`, which `torch.cuda` itself calls.

    So they also serve a library that imported a function of `torch.cuda` before we patched it.
    """
    cuda = torch.device("cuda")
    # Each of these has two names: `_cuda_<first>` and `_accelerator_<second>`.
    both: dict[tuple[str, str], Callable[..., object]] = {
        ("getDevice", "getDeviceIndex"): lambda: tls.device,
        ("setDevice", "setDeviceIndex"): _set_device,
        ("exchangeDevice", "exchangeDevice"): _set_device,
        ("maybeExchangeDevice", "maybeExchangeDevice"): _set_device,
        ("synchronize", "synchronizeDevice"): lambda *device: machine.synchronize(),
        ("emptyCache", "emptyCache"): lambda: machine.empty_cache(),
        ("memoryStats", "getDeviceStats"): _stats,
        ("resetPeakMemoryStats", "resetPeakStats"): lambda d: machine.allocator(d).reset_peaks(),
        ("resetAccumulatedMemoryStats", "resetAccumulatedStats"): _nothing,
        ("cudaCachingAllocator_set_allocator_settings", "setAllocatorSettings"): _configure,
    }
    return {
        **{f"_cuda_{names[0]}": function for names, function in both.items()},
        **{f"_accelerator_{names[1]}": function for names, function in both.items()},
        "_cuda_setMemoryFraction": _set_fraction,
        "_cuda_getMemoryFraction": _fraction,
        "_cuda_getAllocatorBackend": lambda: "native",
        "_cuda_getCurrentRawStream": lambda device: streams.current(device).stream_id,
        "_cuda_hostMemoryStats": lambda: collections.defaultdict(int),
        "_cuda_clearCublasWorkspaces": _nothing,
        "_cuda_attach_out_of_memory_observer": _nothing,
        "_cuda_set_sync_debug_mode": _nothing,
        "_host_emptyCache": _nothing,
        "_mps_is_available": lambda: False,  # On a Mac, many scripts would choose MPS first.
        "_get_accelerator": lambda check=False: cuda,
        "_accelerator_getAccelerator": lambda: cuda,
        "_accelerator_deviceCount": lambda: machine.count,
        "_accelerator_getStream": streams.current,
        "_accelerator_setStream": streams.set_current,
        "_accelerator_isAllocatorInitialized": lambda: True,
        "_accelerator_getMemoryInfo": _free_and_total,
        "_accelerator_emptyHostCache": _nothing,
    }
