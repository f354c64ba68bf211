"""Several GPUs: rank 0 runs alone, and the other ranks are taken to be just like it."""

from __future__ import annotations

import torch.distributed

from oomcast.virtual import host
from oomcast.virtual.machine import machine


def install() -> None:
    host.install()
    if not torch.distributed.is_available():
        return
    from oomcast.virtual.distributed import buckets, collectives, groups, shards
    from oomcast.virtual.libraries import deepspeed

    groups.install(alone=not machine.compute)
    collectives.install()
    buckets.install()
    deepspeed.install()
    if not machine.compute:
        shards.install()
