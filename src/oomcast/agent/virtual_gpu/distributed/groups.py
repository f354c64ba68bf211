"""Process groups that claim to be NCCL's. They connect nowhere, or use gloo in compute mode."""

from __future__ import annotations

import datetime
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar
from urllib.parse import parse_qsl, urlparse

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from oomcast.agent import patching
from oomcast.agent.virtual_gpu import torch_private
from oomcast.agent.virtual_gpu.distributed import nccl_devices

T = TypeVar("T")

_other_reductions: list[object] = []  # It has an entry while a reduction other than a sum runs.


def install(alone: bool) -> None:
    """Patch `torch.distributed`. `alone` says that no other rank is running."""
    _pretend_nccl_is_available()
    _stand_in_backend("fake" if alone else "gloo")
    nccl_devices.install()
    if alone:
        _skip_rendezvous()
        for name in ("allreduce", "allreduce_coalesced", "reduce"):
            patching.wrap(dist.ProcessGroup, name)(_note_reduction)


def size_of(boxed_group: torch.ScriptObject) -> int:
    """The number of ranks in a process group, in the form in which an operator is given it."""
    return int(dist.ProcessGroup.unbox(boxed_group).size())


def is_summing() -> bool:
    """Whether the reduction in progress is a sum. Older operators do not let Python see that."""
    return not _other_reductions


def _note_reduction(original: Callable[..., T], *args: object, **kwargs: object) -> T:
    """Run a group's reduction, noting for `is_summing` if it is anything but a sum."""
    asked = (getattr(value, "reduceOp", value) for value in (*args, *kwargs.values()))
    kinds = (dist.ReduceOp, dist.ReduceOp.RedOpType)
    if all(value == dist.ReduceOp.SUM for value in asked if isinstance(value, kinds)):
        return original(*args, **kwargs)
    _other_reductions.append(original)
    try:
        return original(*args, **kwargs)
    finally:
        _other_reductions.pop()


class _Nccl:
    """Stands in for `ProcessGroupNCCL`. Jobs fill in its options, and use it in `isinstance`."""

    class Options:
        """Accepts whatever settings a job gives it."""

        def __init__(self, is_high_priority_stream: bool = False) -> None:
            self.config = type("NCCLConfig", (), {})()


def _pretend_nccl_is_available() -> None:
    if not c10d.is_nccl_available():
        patching.replace(c10d, "_NCCL_AVAILABLE", True)
        patching.replace(c10d, "default_pg_nccl_timeout", datetime.timedelta(minutes=10))
        for module in (c10d, dist):
            patching.replace(module, "ProcessGroupNCCL", _Nccl, create=True)


def _stand_in_backend(name: str) -> None:
    """Make every new process group use this backend, whichever one the job asks for."""

    @patching.wrap(c10d, "_new_process_group_helper")
    def new_group(
        original: Callable[..., tuple[Any, dist.Store]],
        size: int,
        rank: int,
        ranks: Sequence[int],
        asked: str,
        *rest: object,
        **options: object,
    ) -> tuple[dist.ProcessGroup, dist.Store]:
        if name == "fake":
            torch_private.register_fake_backend()
        for_nccl = {"backend_options", "pg_options", "device_id"}
        options = {key: value for key, value in options.items() if key not in for_nccl}
        group, store = original(size, rank, ranks, dist.Backend(name), *rest, **options)
        # Libraries choose their path by `get_backend()`, so it must give what the job asked for.
        reported = dist.Backend("nccl" if asked == "undefined" else asked)
        torch_private.set_backend_name(group, reported, store)
        nccl_devices.note_group(group, asked)
        if type(group).__name__ == "FakeProcessGroup":
            _mend_python_group(group)
        return group, store

    @patching.wrap(dist.ProcessGroup, "barrier")
    def barrier(
        original: Callable[..., T], group: dist.ProcessGroup, *_: object, **__: object
    ) -> T:
        torch.cuda.synchronize()
        options = dist.distributed_c10d.BarrierOptions()
        options.device = torch.device("cpu")  # C++ would make a tensor on a real GPU
        return original(group, options)


def _mend_python_group(group: Any) -> None:
    """Make the fake group of torch 2.2, which is written in Python, behave as a real one.

    Its barrier gives None, and its gathers are plain copies, which autograd would follow.
    """
    group.barrier = lambda *_, **__: torch_private.finished_work()
    for name in ("allgather", "_allgather_base"):
        setattr(group, name, torch.no_grad()(getattr(group, name)))


class _Store(dist.HashStore):
    """Stands in for `TCPStore`, and keeps its keys in this process."""

    def __init__(self, *_: object, **__: object) -> None:
        super().__init__()


def _skip_rendezvous() -> None:
    """Let rank 0 start without waiting for the others, and without opening a port."""
    patching.replace(dist, "TCPStore", _Store)
    patching.replace(c10d, "_store_based_barrier", lambda *_, **__: None)

    @patching.wrap(c10d, "rendezvous")
    def rendezvous(
        original: Callable[..., Iterator[tuple[dist.Store, int, int]]],
        url: str,
        rank: int,
        size: int,
        **options: object,
    ) -> Iterator[tuple[dist.Store, int, int]]:
        given = dict(parse_qsl(urlparse(url).query))
        rank = int(rank if rank >= 0 else given.get("rank", os.environ.get("RANK", -1)))
        size = int(size if size > 0 else given.get("world_size", os.environ.get("WORLD_SIZE", -1)))
        if rank < 0 or size < 0:
            return original(url, rank, size, **options)  # It raises, and names the missing one.
        if rank > 0:  # A launcher that oomcast does not know started it. Rank 0 stands for it.
            os._exit(0)
        return iter([(_Store(), rank, size)])
