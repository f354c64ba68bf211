"""The figures of each GPU, with the public log that each capacity was taken from.

A capacity is CUDA's `totalGlobalMem`, which PyTorch calls `total_memory`. It varies with the
driver, and Windows reports the size on the box, so a row has the least that was found for Linux.
Its source quotes that log, with the words by which a search of GitHub's files finds it. Most come
from the banners of Unsloth (whose "GB" are GiB), Ultralytics and llama.cpp.

Overheads are those of out-of-memory messages from the same generation: what the process used, less
what PyTorch had reserved. Multiprocessors are the makers' counts.
"""

from __future__ import annotations

from typing import NamedTuple

MIB = 1 / 1024  # in GiB
NOMINAL = "nominal size less the driver's usual share"


class Row(NamedTuple):
    """One model of GPU. Sizes are in GiB."""

    name: str
    capacity: float
    capability: tuple[int, int]
    multiprocessors: int
    overhead: tuple[float, float]  # alone, and as one rank of several
    source: str
    aliases: str = ""  # other names, as `gpus.py` shortens them
    named: bool = True  # the log names this very GPU


def _like(row: Row, name: str, multiprocessors: int, aliases: str = "") -> Row:
    """A GPU for which no log was found. It has the generation and the memory of `row`."""
    source = f"the {row.name}'s, which has as much memory"
    return row._replace(
        name=name, multiprocessors=multiprocessors, source=source, aliases=aliases, named=False
    )


_SMALL, _MIDDLE, _ADA = (0.3, 0.7), (0.4, 0.75), (0.49, 0.75)
_A100, _HOPPER = (0.49, 1.09), (0.65, 1.41)

# The GPUs that people commonly train on, by size. Only these are suggested, in this order, or
# guessed from a log's capacity.
COMMON = (
    _4060 := Row("RTX 4060", 7782 * MIB, (8, 9), 24, _SMALL,
        "RTX 4060, compute capability 8.9, VMM: yes, VRAM: 7782 MiB"),
    Row("RTX 3080", 9.62, (8, 6), 68, _SMALL, "total capacity of 9.62 GiB", named=False),
    Row("RTX 2080 Ti", 10825 * MIB, (7, 5), 68, _SMALL, "GeForce RTX 2080 Ti, 10825MiB"),
    _4070 := Row("RTX 4070", 11.56, (8, 9), 46, _SMALL, "RTX 4070, 11.56 GB"),
    _3060 := Row("RTX 3060", 11906 * MIB, (8, 6), 28, _SMALL,
        "RTX 3060, compute capability 8.6, VMM: yes, VRAM: 11906 MiB"),
    Row("T4", 14912 * MIB, (7, 5), 40, (0.13, 0.5),
        "Tesla T4, compute capability 7.5, VMM: yes, VRAM: 14912 MiB"),
    Row("RTX 5080", 15840 * MIB, (12, 0), 84, _MIDDLE, "GeForce RTX 5080, 15840MiB"),
    _4080 := Row("RTX 4080", 15937 * MIB, (8, 9), 76, _MIDDLE,
        "RTX 4080 SUPER, compute capability 8.9, VMM: yes, VRAM: 15937 MiB", "4080super"),
    Row("V100 16GB", 16130 * MIB, (7, 0), 80, _MIDDLE,
        "V100-SXM2-16GB', major=7, minor=0, total_memory=16130MB", "v100"),
    Row("P100", 16269 * MIB, (6, 0), 56, _SMALL, "Tesla P100-PCIE-16GB, 16269MiB"),
    Row("A10", 21.98, (8, 6), 72, _SMALL, "total capacity of 21.98 GiB", named=False),
    Row("L4", 22563 * MIB, (8, 9), 58, (0.26, 0.7), "NVIDIA L4, 22563MiB"),
    Row("A10G", 21.988, (8, 6), 80, _SMALL, "NVIDIA A10G. Max memory: 21.988 GB"),
    Row("RTX 4090", 24035 * MIB, (8, 9), 128, _ADA, "GeForce RTX 4090, 24035 MB", "4090d"),
    Row("RTX A5000", 24112 * MIB, (8, 6), 64, (0.3, 0.73), "NVIDIA RTX A5000, 24112MiB"),
    Row("RTX 3090", 24123 * MIB, (8, 6), 82, _MIDDLE, "GeForce RTX 3090, 24123 MiB",
        "3090ti"),
    Row("RTX 5090", 31.342, (12, 0), 170, (0.58, 0.9),
        "RTX 5090. Num GPUs = 1. Max memory: 31.342 GB", "5090d"),
    Row("V100 32GB", 32494 * MIB, (7, 0), 80, _MIDDLE,
        "V100-SXM2-32GB, compute capability 7.0, VMM: yes, VRAM: 32494 MiB", "v100s"),
    Row("A100 40GB", 40326 * MIB, (8, 0), 108, _A100,
        "A100-PCIE-40GB', major=8, minor=0, total_memory=40326MB", "a100"),
    Row("L20", 45457 * MIB, (8, 9), 92, _MIDDLE,
        "L20, compute capability 8.9, VMM: yes, VRAM: 45457 MiB"),
    Row("A40", 45416 * MIB, (8, 6), 84, (0.4, 0.73),
        "A40', major=8, minor=6, total_memory=45416MB"),
    Row("L40S", 45457 * MIB, (8, 9), 142, _ADA, "NVIDIA L40S, 45,457 MiB", "l40"),
    Row("RTX 6000 Ada", 47.37, (8, 9), 142, _ADA, "total capacity of 47.37 GiB", named=False),
    Row("RTX A6000", 47.40, (8, 6), 84, (0.4, 0.73), "A6000 (47.40 GiB)"),
    Row("H800 80GB", 79.097, (9, 0), 132, _HOPPER, "the H100 80GB's, which has as much memory",
        "h800", named=False),
    Row("A100 80GB", 81038 * MIB, (8, 0), 108, _A100, "NVIDIA A100 80GB PCIe, 81038MiB"),
    Row("A800 80GB", 81051 * MIB, (8, 0), 108, _A100, "NVIDIA A800 80GB PCIe, 81051MiB", "a800"),
    Row("H100 80GB", 79.097, (9, 0), 132, _HOPPER,
        "H100 80GB HBM3. Num GPUs = 8. Max memory: 79.097 GB", "h100"),
    Row("RTX PRO 6000", 97247 * MIB, (12, 0), 188, (0.65, 1.0),
        "Blackwell Workstation Edition, compute capability 12.0, VMM: yes, VRAM: 97247 MiB"),
    Row("H20", 97285 * MIB, (9, 0), 78, (0.5, 1.41),
        "H20', major=9, minor=0, total_memory=97285MB"),
    _H200 := Row("H200", 139.7, (9, 0), 132, _HOPPER, "H200. Num GPUs = 1. Max memory: 139.7 GB",
        "h200141gb h200nvl"),
    Row("B200", 182631 * MIB, (10, 0), 148, (0.75, 1.6),
        "B200', major=10, minor=0, total_memory=182631MB", "b200180gb b200192gb"),
    # ROCm's capabilities do not mean Hopper. No overhead is known, so the A100's stands in.
    _MI250 := Row("MI250", 65520 * MIB, (9, 0), 104, _A100,  # one die, which PyTorch sees as a GPU
        "MI250X/MI250', major=9, minor=0, gcnArchName='gfx90a', total_memory=65520MB", "mi250x"),
    _like(_MI250, "MI210", 104),
    Row("MI300X", 191.69, (9, 4), 304, _A100, "total capacity of 191.69 GiB", "mi300"),
)  # fmt: skip

# Capacities in GiB that logs from other drivers often show, by which `explain` knows a GPU too.
ALSO_LOGGED = {
    "RTX 2080 Ti": 10.76, "A10G": 22.06, "RTX 4090": 23.52, "RTX 3090": 23.70, "L40S": 44.52,
    "RTX A6000": 47.54, "A100 80GB": 79.15, "H100 80GB": 79.18,
}  # fmt: skip

# The GPUs that are found only by their names.
OTHERS = (
    Row("GTX 1080 Ti", 11169 * MIB, (6, 1), 28, _SMALL, "GeForce GTX 1080 Ti, 11169 MiB", "1080ti"),
    Row("Titan RTX", 23.46, (7, 5), 72, _SMALL, "total capacity of 23.46 GiB", named=False),
    Row("RTX 8000", 44.4, (7, 5), 72, _SMALL, f"{NOMINAL}, with ECC", named=False),
    _3070 := Row("RTX 3070", 7834 * MIB, (8, 6), 46, _SMALL, "GeForce RTX 3070, 7834 MiB",
        "3070ti"),
    _like(_3070, "RTX 3060 Ti", 38),
    _like(_3060, "RTX 3080 Ti", 80),
    _like(_4060, "RTX 4060 Ti 8GB", 34, "4060ti"),
    Row("RTX 4060 Ti 16GB", 15944 * MIB, (8, 9), 34, _SMALL,
        "RTX 4060 Ti, compute capability 8.9, VMM: yes, VRAM: 15944 MiB"),
    _like(_4070, "RTX 4070 Super", 56),
    _like(_4070, "RTX 4070 Ti", 60),
    _like(_4080, "RTX 4070 Ti Super", 66),
    Row("RTX 5060 Ti 16GB", 15.444, (12, 0), 36, _MIDDLE,
        "RTX 5060 Ti. Num GPUs = 2. Max memory: 15.444 GB"),
    _5070 := Row("RTX 5070", 11.5, (12, 0), 48, _MIDDLE, "GeForce RTX 5070, 11.5 GB"),
    Row("RTX 5070 Ti", 15808 * MIB, (12, 0), 70, _MIDDLE,
        "RTX 5070 Ti, compute capability 12.0, VMM: yes, VRAM: 15808 MiB"),
    Row("RTX A4000", 15.5, (8, 6), 48, _SMALL, NOMINAL, named=False),
    Row("RTX A4500", 19.4, (8, 6), 56, _SMALL, NOMINAL, named=False),
    Row("P40", 22905 * MIB, (6, 1), 30, _SMALL,
        "Tesla P40, compute capability 6.1, VMM: yes, VRAM: 22905 MiB"),
    Row("A30", 23.49, (8, 0), 56, _A100, "total capacity of 23.49 GiB"),
    Row("H100 NVL", 93.016, (9, 0), 132, _HOPPER, "H100 NVL. Num GPUs = 1. Max memory: 93.016 GB",
        "h10094gb"),
    _like(_H200, "H20-3e", 78, "h20141gb"),
    Row("GH200", 94.50, (9, 0), 132, _HOPPER, "`NVIDIA GH200 480GB` with 94.50 GiB",
        "gh20096gb gh200120gb gh200480gb"),  # the larger sizes are those of the CPU's memory
    Row("GB200", 184.31, (10, 0), 152, (0.75, 1.6), "total capacity of 184.31 GiB"),
    Row("B300", 267.68, (10, 3), 148, (0.75, 1.6), "B300 (267.68 GiB)", "b300ac b300288gb"),
    # Its memory is also the machine's RAM.
    Row("GB10", 119.698, (12, 1), 48, (0.65, 1.0), "GB10. Num GPUs = 1. Max memory: 119.698 GB",
        "dgxspark"),
    # A laptop's GPU shares little but its name with the desktop's.
    Row("RTX 3050 Laptop", 3759 * MIB, (8, 6), 16, _SMALL, "RTX 3050 Laptop GPU, 3759 MiB",
        "3050tilaptop"),
    Row("RTX 3060 Laptop", 5.6, (8, 6), 30, _SMALL, NOMINAL, named=False),
    _like(_3070, "RTX 3070 Laptop", 40, "3070tilaptop"),
    _like(_3070, "RTX 3080 Laptop", 48),
    Row("RTX 3080 Ti Laptop", 15.5, (8, 6), 58, _SMALL, NOMINAL, named=False),
    Row("RTX 4050 Laptop", 5772 * MIB, (8, 9), 20, _SMALL, "RTX 4050 Laptop GPU, 5772 MB"),
    _like(_4060, "RTX 4060 Laptop", 24),
    Row("RTX 4070 Laptop", 7782 * MIB, (8, 9), 36, _SMALL,
        "RTX 4070 Laptop GPU, compute capability 8.9, VMM: yes, VRAM: 7782 MiB"),
    _like(_4070, "RTX 4080 Laptop", 58),
    _like(_4080, "RTX 4090 Laptop", 76),
    _5070M := Row("RTX 5070 Laptop", 7705 * MIB, (12, 0), 36, _MIDDLE,
        "RTX 5070 Laptop GPU, compute capability 12.0, VMM: yes, VRAM: 7705 MiB"),
    _like(_5070M, "RTX 5050 Laptop", 20),
    _like(_5070M, "RTX 5060 Laptop", 26),
    _like(_5070, "RTX 5070 Ti Laptop", 46),
    Row("RTX 5080 Laptop", 15.471, (12, 0), 60, _MIDDLE,
        "RTX 5080 Laptop GPU. Num GPUs = 1. Max memory: 15.471 GB"),
    _5090M := Row("RTX 5090 Laptop", 23.4, (12, 0), 82, _MIDDLE, "RTX 5090 Laptop GPU, 23.4 GiB"),
    _like(_5070M, "RTX 5060", 30),
    _like(_5070M, "RTX 5060 Ti 8GB", 36, "5060ti"),
    _like(_5090M, "RTX 5090D V2", 170),
    Row("RTX 2060 Super", 7.6, (7, 5), 34, _SMALL, NOMINAL, named=False),
    Row("RTX 2070 Super", 7.6, (7, 5), 40, _SMALL, NOMINAL, named=False),
    Row("RTX 2080 Super", 7.6, (7, 5), 48, _SMALL, NOMINAL, named=False),
)  # fmt: skip
