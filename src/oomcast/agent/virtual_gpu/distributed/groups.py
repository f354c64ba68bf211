"""Process groups that connect nowhere, or that use gloo where the arithmetic is real.

The private API of `torch.distributed`'s groups is used here and nowhere else.
"""

from __future__ import annotations

import datetime
import os
from typing import Any
from urllib.parse import parse_qsl, urlparse

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from oomcast.agent import patching

NCCL_VERSION = (2, 27, 5)

_other_reductions: list[Any] = []


def install(alone: bool) -> None:
    _claim_nccl()
    _stand_in_backend("fake" if alone else "gloo")
    if alone:
        _meet_nobody()
        for name in ("allreduce", "allreduce_coalesced", "reduce"):
            patching.wrap(dist.ProcessGroup, name)(_note_reduction)


def finished(result: Any = None) -> Any:
    """The `Work` of a collective that is over, as an operator returns it."""
    return _work(result).boxed()


def _work(result: Any = None) -> Any:
    future = torch.futures.Future()
    future.set_result(result)
    return torch._C._distributed_c10d._create_work_from_future(future)


def size_of(boxed_group: Any) -> int:
    return int(dist.ProcessGroup.unbox(boxed_group).size())


def is_summing() -> bool:
    """Whether the reduction in progress is a sum. Older operators do not let Python see that."""
    return not _other_reductions


def _note_reduction(original: Any, *args: Any, **kwargs: Any) -> Any:
    asked = (getattr(value, "reduceOp", value) for value in (*args, *kwargs.values()))
    kinds = (dist.ReduceOp, dist.ReduceOp.RedOpType)
    if all(value == dist.ReduceOp.SUM for value in asked if isinstance(value, kinds)):
        return original(*args, **kwargs)
    _other_reductions.append(original)
    try:
        return original(*args, **kwargs)
    finally:
        _other_reductions.pop()


def waits() -> list[Any]:
    """The operators that end a functional collective."""
    namespaces = torch.ops._c10d_functional, torch.ops.c10d_functional
    return [space.wait_tensor.default for space in namespaces if hasattr(space, "wait_tensor")]


class _Nccl:
    """What a CPU build lacks. Jobs fill in the options, and ask `isinstance`."""

    class Options:
        def __init__(self, is_high_priority_stream: bool = False) -> None:
            self.config = type("NCCLConfig", (), {})()


def _claim_nccl() -> None:
    if not c10d.is_nccl_available():
        patching.replace(c10d, "_NCCL_AVAILABLE", True)
        patching.replace(c10d, "default_pg_nccl_timeout", datetime.timedelta(minutes=10))
        for module in (c10d, dist):
            patching.replace(module, "ProcessGroupNCCL", _Nccl, create=True)
    patching.when_imported("torch.cuda.nccl")(
        lambda nccl: patching.replace(nccl, "version", lambda: NCCL_VERSION)
    )


def _stand_in_backend(name: str) -> None:
    @patching.wrap(c10d, "_new_process_group_helper")
    def new_group(
        original: Any, size: int, rank: int, ranks: Any, asked: Any, *rest: Any, **options: Any
    ) -> Any:
        if name == "fake":
            import torch.testing._internal.distributed.fake_pg  # noqa: F401  (registers it)
        for_nccl = {"backend_options", "pg_options", "device_id"}
        options = {key: value for key, value in options.items() if key not in for_nccl}
        group, store = original(size, rank, ranks, dist.Backend(name), *rest, **options)
        if group in c10d._world.pg_map:  # libraries choose their path by `get_backend()`
            c10d._world.pg_map[group] = (
                dist.Backend("nccl" if asked == "undefined" else asked),
                store,
            )
        if type(group).__name__ == "FakeProcessGroup":  # in torch 2.2, whose barrier gives None
            group.barrier = lambda *_, **__: _work()
        return group, store

    @patching.wrap(dist.ProcessGroup, "barrier")
    def barrier(original: Any, group: Any, *_: Any, **__: Any) -> Any:
        torch.cuda.synchronize()
        options = dist.distributed_c10d.BarrierOptions()
        options.device = torch.device("cpu")  # C++ would make a tensor on a real GPU
        return original(group, options)


class _Store(dist.HashStore):
    def __init__(self, *_: Any, **__: Any) -> None:
        super().__init__()


def _meet_nobody() -> None:
    patching.replace(dist, "TCPStore", _Store)
    patching.replace(c10d, "_store_based_barrier", lambda *_, **__: None)

    @patching.wrap(c10d, "rendezvous")
    def rendezvous(original: Any, url: str, rank: int, size: int, **options: Any) -> Any:
        given = dict(parse_qsl(urlparse(url).query))
        rank = int(rank if rank >= 0 else given.get("rank", os.environ.get("RANK", -1)))
        size = int(size if size > 0 else given.get("world_size", os.environ.get("WORLD_SIZE", -1)))
        if rank < 0 or size < 0:
            return original(url, rank, size, **options)  # says which of them is missing
        if rank > 0:  # started by a launcher that oomcast does not know; rank 0 speaks for it
            os._exit(0)
        return iter([(_Store(), rank, size)])
