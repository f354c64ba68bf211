"""The table of cards."""

from __future__ import annotations

from collections.abc import Sequence

from rich.table import Table

from oomcast.common.catalog.gpus import Card, option_name
from oomcast.common.messages.text import format_size, text
from oomcast.frontend.report.terminal import console


def print_cards(cards: Sequence[Card], language: str) -> None:
    table = Table(box=None, pad_edge=False)
    for name in ("option", "capacity", "overhead", "rank_overhead", "capability", "figures"):
        side = name in ("option", "figures")
        table.add_column(text(f"gpus.{name}").render(language), justify="left" if side else "right")
    for card in cards:
        table.add_row(
            option_name(card),
            f"{card.capacity / 2**30:.2f} GiB",
            format_size(card.overhead),
            format_size(card.distributed_overhead),
            "ROCm" if card.vendor == "amd" else "{}.{}".format(*card.capability),
            text("gpus.seen" if card.measured else "gpus.not_measured").render(language),
        )
    screen = console()
    screen.print(table)
    screen.print("\n" + text("gpus.footer").render(language))
    screen.print(f"  oomcast plan --gpu {option_name(cards[0]) if len(cards) == 1 else 4090}"
                 " --model Qwen3-8B --lora 16")  # fmt: skip
