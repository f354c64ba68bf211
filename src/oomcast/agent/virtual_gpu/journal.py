"""What the virtual GPU writes down as a job runs: requests, with no addresses and no limit."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

# An event is (code, subject).
ALLOCATE = 0  # an Allocation
FREE = 1  # the same Allocation
RECORD_STREAM = 2  # (Allocation, stream)
EMPTY_CACHE = 3  # None
SYNCHRONIZE = 4  # the host waited for all shared blocks (None), or for all but the last N freed
SET_FRACTION = 5  # (gpu, fraction), from `set_per_process_memory_fraction`
CONFIGURE = 6  # allocator settings, as text; one comes before the first allocation
Event = tuple[int, Any]

Site = tuple[str, int]
Formula = tuple[Callable[..., int], tuple[int, ...]]


class Allocation:
    """One request to the allocator, and where it came from.

    `kind` is filled in once the owner is known, which may be long after the request. A kernel
    whose size is rounded or stepped gives a `formula`: `size == function(*arguments)`, where each
    argument is a plain polynomial in the batch's dimensions. Such a size may be 0: no request.
    """

    __slots__ = (
        "dtype",
        "formula",
        "gpu",
        "kind",
        "module",
        "op",
        "phase",
        "shape",
        "site",
        "size",
        "stream",
    )

    def __init__(
        self,
        gpu: int,
        size: int,
        stream: int = 0,
        op: str = "",
        shape: tuple[int, ...] = (),
        dtype: str = "",
        site: Site | None = None,
        module: str = "",
        phase: str = "setup",
        formula: Formula | None = None,
    ) -> None:
        self.gpu = gpu
        self.size = size
        self.stream = stream
        self.op = op
        self.shape = shape
        self.dtype = dtype
        self.site = site
        self.module = module
        self.phase = phase
        self.formula = formula
        self.kind: str | None = None


class Journal:
    """Events in order. The reader takes them away with `drain`, and sets `phase` as it changes."""

    def __init__(self) -> None:
        self.events: list[Event] = []
        self.phase = "setup"
        self.module = ""
        self.shapes_from_values = 0  # ops so far whose output's shape depended on a batch's values

    def drain(self) -> list[Event]:
        events, self.events = self.events, []
        return events
