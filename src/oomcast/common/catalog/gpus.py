"""The GPUs that can be forecast, and how to find one by its name. `gpu_table` has the figures."""

from __future__ import annotations

import dataclasses
import difflib
import re
from dataclasses import dataclass

from oomcast.common.catalog.gpu_table import COMMON, NOMINAL, OTHERS, Row

GIB = 2**30
MAX_GPUS = 100_000


@dataclass(frozen=True)
class GpuSpec:
    """One model of GPU: its memory, and what decides which kernels PyTorch chooses on it."""

    name: str
    capacity: int  # bytes, as `torch.cuda.get_device_properties().total_memory` reports them
    capability: tuple[int, int]
    multiprocessors: int
    overhead: int  # the CUDA context and libraries, outside PyTorch's allocator
    distributed_overhead: int  # the same for one rank of several, with NCCL
    vendor: str = "nvidia"
    measured: bool = True  # a real PyTorch was seen to report this capacity
    source: str = ""

    def overhead_for(self, ranks: int) -> int:
        """The bytes that each process of a job with this many ranks takes outside the allocator."""
        return self.distributed_overhead if ranks > 1 else self.overhead


class UnknownGpuError(LookupError):
    """No GPU has this name. `nearest` holds names that are like it."""

    def __init__(self, name: str, nearest: list[str]) -> None:
        super().__init__(name)
        self.name, self.nearest = name, nearest


# A bare size means the commonest GPU of that size.
_BY_SIZE = {
    8: "RTX 4060", 10: "RTX 3080", 11: "RTX 2080 Ti", 12: "RTX 3060", 16: "RTX 4080",
    24: "RTX 4090", 32: "RTX 5090", 40: "A100 40GB", 48: "RTX A6000", 80: "A100 80GB",
    96: "H20", 141: "H200",
}  # fmt: skip
_FILLER = (
    r"nvidia|geforce|tesla|quadro|amd|instinct|rtx|sxm\d?|pcie|hbm\de?|generation|blackwell"
    r"|workstation|server|edition|max-?q|gpu"
)
_SIZED = re.compile(r"(?:(.*?)[\s_-]+)?(\d+(?:\.\d+)?)\s*g(?:i?b)?", re.IGNORECASE)


def _key(name: str) -> str:
    key = re.sub(rf"{_FILLER}|[\s_-]", "", name.lower())
    return re.sub(r"(?<=\d)g(ib)?$", "gb", key) if key != "a10g" else key


def _spec(row: Row) -> GpuSpec:
    alone, rank = (round(size * GIB) for size in row.overhead)
    is_amd = row.name.startswith("MI")
    return GpuSpec(
        row.name, round(row.capacity * GIB), row.capability, row.multiprocessors, alone, rank,
        vendor="amd" if is_amd else "nvidia",
        measured=row.named and not is_amd,
        source=row.source,
    )  # fmt: skip


COMMON_GPUS = tuple(map(_spec, COMMON))
GPUS = (*COMMON_GPUS, *map(_spec, OTHERS))
_BY_KEY = {
    key: gpu_spec
    for gpu_spec, row in zip(GPUS, (*COMMON, *OTHERS), strict=True)
    for key in (_key(gpu_spec.name), *row.aliases.split())
}


def find_gpu(name: str) -> GpuSpec:
    """Find a GPU by a name such as `4090`, `RTX 4090`, `A100-80GB` or `24GB`.

    A name such as `4090-48GB` gives that model with another amount of memory.
    """
    gpu_spec = _BY_KEY.get(_key(name)) or _by_size(name.strip())
    if gpu_spec is None:
        keys = difflib.get_close_matches(_key(name)[:40], _BY_KEY, n=4, cutoff=0.45)
        raise UnknownGpuError(name, list(dict.fromkeys(_BY_KEY[key].name for key in keys)))
    return gpu_spec


def find_gpus(words: str) -> tuple[GpuSpec, int | None]:
    """Read `4x4090` or `4090x4` as a GPU and a count. The count is None if there is none."""
    before = re.fullmatch(r"\s*(\d{1,9})\s*[x×*]\s*(.*[^\d\s].*|\d{4})\s*", words, re.IGNORECASE)
    after = re.fullmatch(r"(.+?)\s*[x×*:]\s*(\d{1,3})\s*", words, re.IGNORECASE)
    count, name = before.groups() if before else after.groups()[::-1] if after else (None, words)
    gpu_spec = find_gpu(name)
    if count is not None and not 1 <= int(count) <= MAX_GPUS:
        raise UnknownGpuError(words, [gpu_spec.name])
    return gpu_spec, None if count is None else int(count)


def option_name(gpu_spec: GpuSpec, count: int | None = None) -> str:
    """Write a GPU and a count as one word for `--gpu`."""
    name = gpu_spec.name.removeprefix("RTX ").replace(" ", "-")
    return f"{count}x{name}" if count and count > 1 else name


def _by_size(name: str) -> GpuSpec | None:
    """Find a GPU whose name ends in a size, and make one up if the table has no such size."""
    match = _SIZED.fullmatch(name)
    if match is None or not 1 <= (size := float(match[2])) <= 4096:
        return None
    model = _key(match[1] or "")
    gpu_spec = _BY_KEY.get(model or _key(_BY_SIZE.get(int(size), "RTX 3090")))
    # Error correction and the driver take up to a tenth of the size on the box.
    if gpu_spec is None or 0.9 * size <= gpu_spec.capacity / GIB <= size:
        return gpu_spec
    label = f"{re.sub(r' [0-9]+GB$', '', gpu_spec.name)} {size:g}GB" if model else f"{size:g}GB"
    capacity = round(size * 0.97 * GIB)
    return dataclasses.replace(
        gpu_spec, name=label, capacity=capacity, measured=False, source=NOMINAL
    )
