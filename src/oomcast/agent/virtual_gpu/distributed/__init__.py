"""Distributed training: rank 0 runs alone, and the other ranks are taken to be just like it.

In compute mode every rank really runs, and they talk through gloo.
"""

from __future__ import annotations

import torch.distributed

from oomcast.agent.virtual_gpu.machine import machine


def install() -> None:

    if not torch.distributed.is_available():
        return
    from oomcast.agent.virtual_gpu.distributed import buckets, collectives, groups, shards
    from oomcast.agent.virtual_gpu.stubs import deepspeed

    groups.install(alone=not machine.compute)
    collectives.install()
    buckets.install()
    deepspeed.install()
    if not machine.compute:
        shards.install()
