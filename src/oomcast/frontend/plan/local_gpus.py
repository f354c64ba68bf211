"""Finds the GPUs to forecast: those that the user names, or this machine's own.

The machine is asked through NVML, so no GPU is opened for computing.
"""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
from types import ModuleType

from oomcast.common import debug
from oomcast.common.catalog.gpus import GIB, GpuSpec, UnknownGpuError, find_gpu, find_gpus
from oomcast.common.errors import InputError
from oomcast.common.messages.text import text

_ASCEND = re.compile(r"ascend|昇腾|910[a-d]", re.IGNORECASE)


def parse_gpu(words: str) -> tuple[GpuSpec, int | None]:
    """Read the value of `--gpu`: a GPU, and a count if one is given."""
    try:
        return find_gpus(words)
    except UnknownGpuError as error:
        if _ASCEND.search(words):
            raise InputError(text("question.card_not_cuda", name=words)) from None
        message = "question.card_nearest" if error.nearest else "question.card_unknown"
        raise InputError(text(message, name=words, nearest=error.nearest)) from None


def local_gpus() -> list[GpuSpec]:
    """Return the GPUs that a job started from here would see, or none if there is no driver."""
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:  # there is no driver
        return []
    try:
        count = pynvml.nvmlDeviceGetCount()
        handles = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(count)]
        return [
            _spec_of(pynvml, handle) for handle in _visible(pynvml, _in_cuda_order(pynvml, handles))
        ]
    except pynvml.NVMLError as error:
        debug.caught("asking NVML for the GPUs", error)
        return []
    finally:
        pynvml.nvmlShutdown()


def _in_cuda_order(nvml: ModuleType, handles: list[object]) -> list[object]:
    """Number the GPUs as CUDA does. NVML goes by the PCI bus, and CUDA puts the fastest first.

    CUDA's measure of speed is not documented. Cores times their clock stands in for it.
    """

    def speed(handle: object) -> int:
        clock = nvml.nvmlDeviceGetMaxClockInfo(handle, nvml.NVML_CLOCK_SM)
        return int(nvml.nvmlDeviceGetNumGpuCores(handle) * clock)

    alike = len(set(map(nvml.nvmlDeviceGetName, handles))) < 2
    if alike or os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID":
        return handles
    try:
        return sorted(handles, key=speed, reverse=True)
    except nvml.NVMLError as error:
        debug.caught("asking NVML which GPU is the fastest", error)
        return handles


def _visible(nvml: ModuleType, handles: list[object]) -> list[object]:
    """Return the GPUs, or MIG instances, that CUDA_VISIBLE_DEVICES leaves to a job."""
    names = os.environ.get("CUDA_VISIBLE_DEVICES")
    if names is None:
        return [_first_instance(nvml, handle) for handle in handles]
    found = []
    for name in filter(None, map(str.strip, names.split(","))):
        if name.startswith("MIG-"):
            found.append(nvml.nvmlDeviceGetHandleByUUID(name))
        found += [
            _first_instance(nvml, handle)
            for index, handle in enumerate(handles)
            if name == str(index) or nvml.nvmlDeviceGetUUID(handle).startswith(name)
        ]
    return found


def _first_instance(nvml: ModuleType, handle: object) -> object:
    """Return the MIG instance that CUDA would use on this GPU, or the GPU if it is not divided."""
    with contextlib.suppress(nvml.NVMLError):  # most GPUs have no MIG
        if nvml.nvmlDeviceGetMigMode(handle)[0] == nvml.NVML_DEVICE_MIG_ENABLE:
            for index in range(nvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
                with contextlib.suppress(nvml.NVMLError):  # this one is empty, or is not ours
                    return nvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, index)
    return handle


def _spec_of(nvml: ModuleType, handle: object) -> GpuSpec:
    """Describe a local GPU. What NVML cannot say comes from our table, or else from a 4090."""
    whole = handle
    with contextlib.suppress(nvml.NVMLError):  # drivers from before MIG
        if nvml.nvmlDeviceIsMigDeviceHandle(handle):
            whole = nvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(handle)
    name = nvml.nvmlDeviceGetName(whole)
    try:
        like = find_gpu(name)
    except UnknownGpuError:
        like = dataclasses.replace(find_gpu("4090"), name=name)
    capacity = _capacity(nvml, handle)
    if whole is not handle:
        name = f"{like.name} MIG"
    elif abs(capacity - like.capacity) < GIB:  # Our name may hold a size that this GPU lacks.
        name = like.name
    return dataclasses.replace(
        like,
        name=name,
        capacity=capacity,
        capability=tuple(nvml.nvmlDeviceGetCudaComputeCapability(whole)),
        measured=True,
        source="NVML",
    )


def _capacity(nvml: ModuleType, handle: object) -> int:
    try:
        capacity: int = nvml.nvmlDeviceGetMemoryInfo(handle).total
    except nvml.NVMLError_NotSupported:  # A GB10 has no memory of its own, and uses the RAM.
        return local_ram()
    with contextlib.suppress(nvml.NVMLError):  # older drivers do not say what they keep back
        capacity -= nvml.nvmlDeviceGetMemoryInfo(handle, nvml.nvmlMemory_v2).reserved
    return capacity


def local_ram() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
