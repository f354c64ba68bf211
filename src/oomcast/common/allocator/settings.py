"""This module reads `PYTORCH_CUDA_ALLOC_CONF`, as `c10/core/AllocatorConfig.cpp` does."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from oomcast.common.errors import InputError
from oomcast.common.messages.text import text as message

MIB = 2**20
UNLIMITED = 2**62
INTERVALS = 16  # of `roundup_power2_divisions`: one for each doubling from 1 MiB
VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF")
# Earlier releases ignore this name, although 2.9 warns that it is the one to use (pytorch#183387).
NEW_VARIABLE, NEW_VARIABLE_FROM = "PYTORCH_ALLOC_CONF", (2, 10)
# PyTorch's other options, which do not change what is allocated on a GPU.
_OTHER_KEYS = frozenset({
    "expandable_segments_reserve", "expandable_segments_reserve_by_class",
    "graph_capture_record_stream_reuse", "pinned_free_catch_all", "pinned_max_cached_size_mb",
    "pinned_max_round_threshold_mb", "pinned_num_register_threads",
    "pinned_reserve_segment_size_mb", "pinned_use_background_threads",
    "pinned_use_cuda_host_register", "pinned_use_hip_host_register", "release_lock_on_cudamalloc",
    "release_lock_on_hipmalloc", "throw_on_cudamalloc_oom",
})  # fmt: skip
_FOR_ANY_BACKEND = ("backend", "per_process_memory_fraction")


def settings_text(environ: Mapping[str, str], torch_version: str) -> str:
    """Return the options that this torch reads. The first variable that is set wins."""
    release = tuple(map(int, re.findall(r"\d+", torch_version)[:2]))
    names = (*VARIABLES, NEW_VARIABLE) if release >= NEW_VARIABLE_FROM else VARIABLES
    return next((environ[name] for name in names if name in environ), "")


def ignored_text(environ: Mapping[str, str], torch_version: str) -> str:
    """Return the options that were given only under a name that this torch does not read."""
    is_read = any(name in environ for name in VARIABLES) or settings_text(environ, torch_version)
    return "" if is_read else environ.get(NEW_VARIABLE, "")


@dataclass(frozen=True)
class Settings:
    """The allocator's options, under PyTorch's names for them. Sizes are in bytes."""

    expandable_segments: bool = False
    max_split_size: int = UNLIMITED
    max_non_split_rounding: int = 20 * MIB
    large_segment_size: int = 20 * MIB
    garbage_collection_threshold: float = 0.0
    roundup_power2_divisions: tuple[int, ...] = (0,) * INTERVALS
    per_process_memory_fraction: float = 1.0
    backend: str = "native"

    @classmethod
    def parse(cls, text: str) -> Settings:
        """Read options such as `max_split_size_mb:128`. Raise `InputError` for an invalid one.

        Options that do not affect GPU memory, such as those for pinned memory, are skipped.
        """
        values = {}
        for option in re.findall(r"(?:\[[^\]]*\]|[^,])+", "".join(text.split())):
            key, colon, value = option.partition(":")
            try:
                if not colon or not (key in _READERS or key in _OTHER_KEYS):
                    raise ValueError(option)
                if key in _READERS:
                    values[key.removesuffix("_mb")] = _READERS[key](value)
            except (ValueError, KeyError) as error:
                raise InputError(message("allocator.invalid", option=option)) from error
        if values.get("backend", "native") != "native":  # CUDA's pool takes none of the others.
            values = {key: values[key] for key in values.keys() & _FOR_ANY_BACKEND}
        return cls(**values)


def _megabytes(value: str) -> int:
    if int(value) < 20:
        raise ValueError(value)
    return min(int(value) * MIB, UNLIMITED)


def _fraction(value: str) -> float:
    if not 0 <= float(value) <= 1:
        raise ValueError(value)
    return float(value)


def _threshold(value: str) -> float:
    if not 0 < float(value) < 1:
        raise ValueError(value)
    return float(value)


def _backend(value: str) -> str:
    if value not in ("native", "cudaMallocAsync", "hipMallocAsync"):
        raise ValueError(value)
    return value


def _power_of_two(value: str) -> int:
    number = int(value)
    if number < 0 or number & (number - 1):
        raise ValueError(value)
    return number


def _divisions(value: str) -> tuple[int, ...]:
    """Read `roundup_power2_divisions`: one number, or a list such as `[256:1,512:2,>:4]`."""
    if not value.startswith("["):
        return (_power_of_two(value),) * INTERVALS
    table, last = [0] * INTERVALS, -1
    for entry in value.strip("[]").split(","):
        megabytes, count = entry.split(":")
        if megabytes == ">":
            span = range(max(last, 0) + 1, INTERVALS)
        else:
            index = min(max(_power_of_two(megabytes).bit_length() - 1, 0), INTERVALS - 1)
            span, last = range(0 if last < 0 else index, index + 1), index
        for interval in span:
            table[interval] = _power_of_two(count)
    return tuple(table)


_READERS: dict[str, Callable[[str], Any]] = {
    "expandable_segments": {"True": True, "False": False}.__getitem__,
    "max_split_size_mb": _megabytes,
    "max_non_split_rounding_mb": _megabytes,
    "large_segment_size_mb": _megabytes,
    "garbage_collection_threshold": _threshold,
    "roundup_power2_divisions": _divisions,
    "per_process_memory_fraction": _fraction,
    "backend": _backend,
}
