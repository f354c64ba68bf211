"""Prints the table of `oomcast gpus`."""

from __future__ import annotations

from collections.abc import Sequence

from rich.table import Table

from oomcast.common.catalog.gpus import GpuSpec, option_name
from oomcast.common.messages.text import format_size, text
from oomcast.frontend.report.terminal import console


def print_gpus(gpu_specs: Sequence[GpuSpec], language: str) -> None:
    table = Table(box=None, pad_edge=False)
    for name in ("option", "capacity", "overhead", "rank_overhead", "capability", "figures"):
        is_words = name in ("option", "figures")
        table.add_column(
            text(f"gpus.{name}").render(language), justify="left" if is_words else "right"
        )
    for gpu_spec in gpu_specs:
        table.add_row(
            option_name(gpu_spec),
            f"{gpu_spec.capacity / 2**30:.2f} GiB",
            format_size(gpu_spec.overhead),
            format_size(gpu_spec.distributed_overhead),
            "ROCm" if gpu_spec.vendor == "amd" else "{}.{}".format(*gpu_spec.capability),
            text("gpus.seen" if gpu_spec.measured else "gpus.not_measured").render(language),
        )
    screen = console()
    screen.print(table)
    screen.print("\n" + text("gpus.footer").render(language))
    example = option_name(gpu_specs[0]) if len(gpu_specs) == 1 else "4090"
    screen.print(f"  oomcast plan --gpu {example} --model Qwen3-8B --lora 16")
