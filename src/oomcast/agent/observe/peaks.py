"""Measures peaks of memory over several overlapping periods, from PyTorch's one pair of counters.

Taking a reading resets those counters. So the peaks that the script itself would read are kept too,
and handed to it when it asks. Nothing here waits for the GPU.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable

import torch

from oomcast.agent import patching

Device = torch.device | str | int | None
_PEAK_KEYS = ("allocated_bytes.all.peak", "reserved_bytes.all.peak")


class Span:
    """Measures a GPU's peak allocated and reserved memory from one call of `take` to the next.

    It has nothing to do with a forecast's spans.
    """

    def __init__(self, device: int) -> None:
        self.device = device
        self.peaks = (0, 0)
        self.now = (0, 0)  # allocated and reserved, at the last `take`
        _counters().spans.add(self)

    def take(self) -> tuple[int, int]:
        """The peaks allocated and reserved since the last call. It starts a new period."""
        self.now = _counters().harvest(self.device)
        peaks, self.peaks = self.peaks, (0, 0)
        return peaks


def allocated(device: int) -> int:
    return int(torch.cuda.memory_stats_as_nested_dict(device)["allocated_bytes"]["all"]["current"])


def limit(device: int, cap: int | None = None) -> int:
    """The most that PyTorch can reserve now, given other processes and any memory fraction."""
    free, total = torch.cuda.mem_get_info(device)
    read = getattr(torch.cuda, "get_per_process_memory_fraction", None)
    allowed = total * read(device) if read else total
    return int(min(allowed, cap or total, free + torch.cuda.memory_reserved(device)))


class _Counters:
    """Owns PyTorch's peak counters, and shares them between every `Span` and the script."""

    def __init__(self) -> None:
        self.spans: weakref.WeakSet[Span] = weakref.WeakSet()
        self._script: dict[int, Span] = {}
        self._read = torch.cuda.memory_stats_as_nested_dict  # ten times quicker than the flat one
        self._reset = torch.cuda.reset_peak_memory_stats
        for owner in (torch.cuda, torch.cuda.memory):
            patching.wrap(owner, "max_memory_allocated")(functools.partial(self._peak, 0))
            patching.wrap(owner, "max_memory_reserved")(functools.partial(self._peak, 1))
            patching.wrap(owner, "memory_stats")(self._stats)
            patching.wrap(owner, "reset_peak_memory_stats")(self._script_resets)

    def harvest(self, device: int) -> tuple[int, int]:
        """Hands the peaks to every span, and returns what is allocated and reserved now."""
        if device not in self._script:
            self._script[device] = Span(device)
        stats = self._read(device)
        allocated, reserved = (stats[name]["all"] for name in ("allocated_bytes", "reserved_bytes"))
        self._reset(device)
        for span in self.spans:
            if span.device == device:
                span.peaks = (
                    max(span.peaks[0], allocated["peak"]),
                    max(span.peaks[1], reserved["peak"]),
                )
        return allocated["current"], reserved["current"]

    def _carried(self, device: Device) -> tuple[int, int]:
        """The peaks that the script would still see, had we not reset the counters."""
        span = self._script.get(_index(device)) if self._script else None
        return span.peaks if span else (0, 0)

    def _peak(self, which: int, original: Callable[..., int], device: Device = None) -> int:
        return int(max(original(device), self._carried(device)[which]))

    def _stats(
        self, original: Callable[..., dict[str, int]], device: Device = None
    ) -> dict[str, int]:
        stats = original(device)
        for key, carried in zip(_PEAK_KEYS, self._carried(device), strict=True):
            if key in stats:
                stats[key] = max(stats[key], carried)
        return stats

    def _script_resets(self, original: Callable[..., object], device: Device = None) -> None:
        index = _index(device)
        self.harvest(index)
        self._script[index].peaks = (0, 0)


def _index(device: Device) -> int:
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return int(torch.cuda.current_device() if index is None else index)


_counters = functools.cache(_Counters)
