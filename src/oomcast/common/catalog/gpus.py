"""The table of the GPUs that can be forecast, and how to find one by its name."""

from __future__ import annotations

import dataclasses
import difflib
import re
from dataclasses import dataclass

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


_LOG = "PyTorch's device total in a public log"
_SHEET = "nominal size less the driver's usual share"

# Where reports differ, the capacity is the least of them. Overheads are those of OOM messages from
# the same generation: process use less what PyTorch had reserved. Multiprocessors are the makers'.
# name, GiB, capability, multiprocessors, overhead alone and as a rank in GiB, source, other names
_TABLE = (
    ("RTX 2080 Ti", 10.76, (7, 5), 68, 0.3, 0.7, _LOG, ""),
    ("RTX 3060", 11.65, (8, 6), 28, 0.3, 0.7, _LOG, ""),
    ("RTX 3080", 9.67, (8, 6), 68, 0.3, 0.7, _SHEET, ""),
    ("RTX 3090", 23.70, (8, 6), 82, 0.4, 0.75, "GaoLii/DSP#10", "3090ti"),
    ("RTX 4060", 7.62, (8, 9), 24, 0.3, 0.7, _SHEET, ""),
    ("RTX 4070", 11.60, (8, 9), 46, 0.3, 0.7, _SHEET, ""),
    ("RTX 4080", 15.57, (8, 9), 76, 0.4, 0.75, _SHEET, ""),
    ("RTX 4090", 23.52, (8, 9), 128, 0.49, 0.75, "pytorch/torchchat#1341", "4090d"),
    ("RTX 5080", 15.46, (12, 0), 84, 0.4, 0.75, _SHEET, ""),
    ("RTX 5090", 31.37, (12, 0), 170, 0.58, 0.9, "Wan-Video/Wan2.1#465", "5090d"),
    ("RTX A5000", 23.55, (8, 6), 64, 0.3, 0.73, _SHEET, ""),
    ("RTX A6000", 47.54, (8, 6), 84, 0.4, 0.73, _LOG, ""),
    ("RTX 6000 Ada", 47.38, (8, 9), 142, 0.49, 0.75, _SHEET, ""),
    ("RTX PRO 6000", 94.97, (12, 0), 188, 0.65, 1.0, _SHEET, ""),
    ("P100", 15.90, (6, 0), 56, 0.3, 0.7, _LOG, ""),
    ("V100 16GB", 15.75, (7, 0), 80, 0.4, 0.75, _LOG, "v100"),
    ("V100 32GB", 31.74, (7, 0), 80, 0.4, 0.75, "liucongg/ChatGLM-Finetuning#73", "v100s"),
    ("T4", 14.56, (7, 5), 40, 0.13, 0.5, "Zheng-Chong/CatVTON#133", ""),
    ("L4", 22.03, (8, 9), 58, 0.26, 0.7, _LOG, ""),
    ("A10", 21.99, (8, 6), 72, 0.3, 0.7, _LOG, ""),
    ("A10G", 22.06, (8, 6), 80, 0.3, 0.7, _LOG, ""),
    ("A40", 44.35, (8, 6), 84, 0.4, 0.73, _LOG, ""),
    ("L20", 44.32, (8, 9), 92, 0.4, 0.75, _SHEET, ""),
    ("L40S", 44.52, (8, 9), 142, 0.49, 0.75, _LOG, "l40"),
    ("A100 40GB", 39.38, (8, 0), 108, 0.49, 1.09, _LOG, "a100"),
    ("A100 80GB", 79.15, (8, 0), 108, 0.49, 1.09, _LOG, ""),
    ("A800 80GB", 79.15, (8, 0), 108, 0.49, 1.09, _LOG, "a800"),
    ("H100 80GB", 79.18, (9, 0), 132, 0.65, 1.41, _LOG, "h100"),
    ("H800 80GB", 79.11, (9, 0), 132, 0.65, 1.41, _SHEET, "h800"),
    ("H20", 95.00, (9, 0), 78, 0.5, 1.41, _LOG, ""),
    ("H200", 139.80, (9, 0), 132, 0.65, 1.41, _LOG, "h200141gb"),
    ("B200", 178.35, (10, 0), 148, 0.75, 1.6, _SHEET, "b200180gb b200192gb"),
    # ROCm's capabilities do not mean Hopper. No overhead is known, so the A100's stands in.
    ("MI210", 63.98, (9, 0), 104, 0.49, 1.09, _SHEET, ""),
    ("MI250", 63.98, (9, 0), 104, 0.49, 1.09, _LOG + ", for each die", "mi250x"),
    ("MI300X", 191.98, (9, 4), 304, 0.49, 1.09, _LOG, "mi300"),
)
# A bare size means the commonest GPU of that size.
_BY_SIZE = {
    8: "RTX 4060", 10: "RTX 3080", 11: "RTX 2080 Ti", 12: "RTX 3060", 16: "RTX 4080",
    24: "RTX 4090", 32: "RTX 5090", 40: "A100 40GB", 48: "RTX A6000", 80: "A100 80GB",
    96: "H20", 141: "H200",
}  # fmt: skip
_FILLER = r"nvidia|geforce|tesla|amd|instinct|rtx|sxm\d?|pcie|hbm\de?|generation|blackwell"
_SIZED = re.compile(r"(?:(.*?)[\s_-]+)?(\d+(?:\.\d+)?)\s*g(?:i?b)?", re.IGNORECASE)


def _key(name: str) -> str:
    key = re.sub(rf"{_FILLER}|[\s_-]", "", name.lower())
    return re.sub(r"(?<=\d)g(ib)?$", "gb", key) if key != "a10g" else key


GPUS = tuple(
    GpuSpec(
        name, round(size * GIB), capability, units, round(alone * GIB), round(rank * GIB),
        vendor="amd" if name.startswith("MI") else "nvidia",
        measured=source != _SHEET and not name.startswith("MI"),
        source=source,
    )
    for name, size, capability, units, alone, rank, source, _ in _TABLE
)  # fmt: skip
_BY_KEY = {
    key: gpu_spec
    for gpu_spec, row in zip(GPUS, _TABLE, strict=True)
    for key in (_key(gpu_spec.name), *row[-1].split())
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
        gpu_spec, name=label, capacity=capacity, measured=False, source=_SHEET
    )
