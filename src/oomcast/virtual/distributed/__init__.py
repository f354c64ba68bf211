"""Several GPUs: rank 0 runs alone, and the other ranks are taken to be just like it."""

from __future__ import annotations


def install() -> None:
    pass
