"""Finds the GPUs to forecast: those that the user names, or this machine's own.

The machine is asked through NVML, so no GPU is opened for computing.
"""

from __future__ import annotations

import contextlib
import dataclasses
import os
from types import ModuleType

from oomcast.common import debug
from oomcast.common.catalog.gpus import GpuSpec, UnknownGpuError, find_gpu, find_gpus
from oomcast.common.errors import InputError
from oomcast.common.messages.text import text


def parse_gpu(words: str) -> tuple[GpuSpec, int | None]:
    """Read the value of `--gpu`: a GPU, and a count if one is given."""
    try:
        return find_gpus(words)
    except UnknownGpuError as error:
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
        return [_spec_of(pynvml, handle) for handle in _visible(pynvml, handles)]
    except pynvml.NVMLError as error:
        debug.caught("asking NVML for the GPUs", error)
        return []
    finally:
        pynvml.nvmlShutdown()


def _visible(nvml: ModuleType, handles: list[object]) -> list[object]:
    names = os.environ.get("CUDA_VISIBLE_DEVICES")
    if names is None:
        return handles
    return [
        handle
        for name in filter(None, map(str.strip, names.split(",")))
        for index, handle in enumerate(handles)
        if name == str(index) or nvml.nvmlDeviceGetUUID(handle).startswith(name)
    ]


def _spec_of(nvml: ModuleType, handle: object) -> GpuSpec:
    """Describe a local GPU. What NVML cannot say comes from our table, or else from a 4090."""
    name = nvml.nvmlDeviceGetName(handle)
    capacity = nvml.nvmlDeviceGetMemoryInfo(handle).total
    with contextlib.suppress(nvml.NVMLError):  # older drivers do not say what they keep back
        capacity -= nvml.nvmlDeviceGetMemoryInfo(handle, nvml.nvmlMemory_v2).reserved
    try:
        like = find_gpu(name)
    except UnknownGpuError:
        like = dataclasses.replace(find_gpu("4090"), name=name)
    capability = tuple(nvml.nvmlDeviceGetCudaComputeCapability(handle))
    return dataclasses.replace(
        like, capacity=capacity, capability=capability, measured=True, source="NVML"
    )


def local_ram() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
