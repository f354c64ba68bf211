"""Collectives among ranks that are all like this one. Nothing moves, and sizes are true."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from oomcast.agent.virtual_gpu.cuda import streams
from oomcast.agent.virtual_gpu.dispatch import contents, dispatch_mode
from oomcast.agent.virtual_gpu.dispatch.operators import Operator
from oomcast.agent.virtual_gpu.distributed import groups
from oomcast.agent.virtual_gpu.machine import machine
from oomcast.agent.virtual_gpu.tensor import storage_info
from oomcast.agent.virtual_gpu.thread_state import HOST
from oomcast.common.capture.job import Note
from oomcast.common.messages.text import text

Arguments = tuple[Any, ...]
_operator = functools.cache(Operator)


def install() -> None:
    dispatch_mode.HANDLERS["c10d"] = _as_it_is if machine.compute else _run
    for wait in groups.waits():  # its meta kernel would make a copy
        dispatch_mode.HANDLERS[wait] = _as_it_is


def _as_it_is(op: Any, args: Arguments, kwargs: dict[str, Any]) -> Any:
    return op(*args, **kwargs)


def _run(op: Any, args: Arguments, kwargs: dict[str, Any]) -> Any:
    operator = _operator(op)
    if effect := EFFECTS.get(operator.name):
        effect(args, operator.given(args, kwargs))
    if torch.__version__ < (2, 8):
        _lend_to_nccl(args)
    if not operator.returns:
        return None
    # DDP and its hooks take the reduced bucket from the future.
    work = groups.finished(args[0] if operator.name == "allreduce_" else None)
    return work if operator.returns == 1 else (args[0], work)


def _reduce(args: Arguments, given: dict[str, Any]) -> None:
    """Jobs count tokens and ranks by summing."""
    for tensor in args[0] if groups.is_summing() else ():
        info = storage_info.peek(tensor)
        real = info is None or not (info.fake or info.trust == storage_info.INVENTED)
        if real and tensor.dtype != torch.bool and tensor.numel() <= contents.SMALL_INTEGERS:
            tensor.mul_(groups.size_of(given["process_group"]))


def _fill(target: Any, source: Any) -> None:
    """With as many copies of `source` as fit, or else with its first part."""
    if not target.numel() or storage_info.peek(target) is storage_info.peek(source) is not None:
        return
    copies, rest = divmod(target.numel(), max(source.numel(), 1))
    if storage_info.is_fake(source) or (copies and rest) or not source.numel():
        storage_info.mark_unknown(target)
        return
    part = source.reshape(-1)[: target.numel()]
    with dispatch_mode.watching():
        if copies > 1:
            target.view(copies, -1).copy_(part)
        else:
            target.copy_(part.view(target.shape))


def _fill_each(args: Arguments, _: dict[str, Any]) -> None:
    targets, sources = storage_info.tensors_in(args[:1]), storage_info.tensors_in(args[1:2])
    for index, target in enumerate(targets):
        _fill(target, sources[index % len(sources)])


def _through_one_buffer(position: int, args: Arguments, given: dict[str, Any]) -> None:
    """NCCL wants one range of memory, so PyTorch makes a flat copy of a list of equal tensors."""
    parts = storage_info.tensors_in([args[position]])
    if (gpu := storage_info.gpu_of(parts[0])) != HOST and len({part.shape for part in parts}) == 1:
        storage_info.scratch(
            gpu, len(parts) * parts[0].numel() * parts[0].element_size(), "nccl_flatten"
        )
    _fill_each(args, given)


@functools.cache
def _report_unlike_ranks() -> None:
    machine.write(Note("guess", text("ranks.unlike")))


@functools.cache
def _nccl_stream() -> int:
    return streams.Stream().stream_id


def _lend_to_nccl(args: Arguments) -> None:
    """Until torch 2.8, a block that NCCL's own stream had used waited for that stream."""
    for info in map(storage_info.peek, storage_info.tensors_in(args)):
        if info is not None and info.allocation is not None:
            machine.record_stream(info.allocation, _nccl_stream())


def _each(names: str, effect: Callable[[Arguments, dict[str, Any]], None]) -> dict[str, Any]:
    return dict.fromkeys(names.split(), effect)


# Broadcasts and barriers change nothing on rank 0.
EFFECTS = {
    **_each("allreduce_ allreduce_coalesced_ reduce_", _reduce),
    **_each("_allgather_base_ allgather_into_tensor_coalesced_ allgather_coalesced_", _fill_each),
    **_each("_reduce_scatter_base_ reduce_scatter_tensor_coalesced_", _fill_each),
    **_each("gather_ scatter_ alltoall_ alltoall_base_", _fill_each),
    **_each("send recv_ recv_any_source_", lambda *_: _report_unlike_ranks()),
    "allgather_": functools.partial(_through_one_buffer, 0),
    "reduce_scatter_": functools.partial(_through_one_buffer, 1),
}
