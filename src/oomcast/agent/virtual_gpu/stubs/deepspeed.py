"""DeepSpeed runs as it is. Its compiled operators, which need nvcc, are stood in for."""

from __future__ import annotations

import os
from typing import Any

import torch

from oomcast.agent import patching
from oomcast.agent.virtual_gpu import torch_private
from oomcast.agent.virtual_gpu.cuda import streams
from oomcast.agent.virtual_gpu.machine import machine
from oomcast.common.errors import OomcastError
from oomcast.common.messages.text import text

# Python makes these optimizers' state, and their kernels only update it in place.
IN_PLACE = ("cpu_adam", "cpu_adagrad", "cpu_lion", "fused_adam", "fused_lamb", "fused_lion")
MAX_QUERIES = 16  # after which an event is over, so that polling for it ends


def install() -> None:
    patching.when_imported("deepspeed.ops.op_builder.builder")(_patch_builder)
    patching.when_imported("deepspeed.runtime.zero.partition_parameters")(_patch_init)
    patching.when_imported("deepspeed.accelerator.cuda_accelerator")(_patch_events)
    if not machine.compute:
        patching.when_imported("deepspeed.runtime.engine")(_patch_reloading)


def _patch_builder(builder: Any) -> None:
    # Importing DeepSpeed beside a GPU asks nvcc for its version.
    patching.wrap(builder, "installed_cuda_version")(lambda *_, **__: _cuda_version())
    if not machine.compute:
        patching.wrap(builder.OpBuilder, "load")(lambda _, self, *__, **___: _load(self.name))


def _patch_init(partitioning: Any) -> None:
    """`zero.Init` sends `torch.empty` and the like to the GPU, which must not apply to our own."""

    @patching.wrap(partitioning, "zero_wrapper_for_fp_tensor_constructor")
    def wrapper_for(original: Any, plain: Any, *args: Any, **kwargs: Any) -> Any:
        theirs = original(plain, *args, **kwargs)
        return lambda *a, **k: (theirs if torch_private.function_mode_is_on() else plain)(*a, **k)


def _patch_events(module: Any) -> None:
    patching.replace(module.CUDA_Accelerator, "Event", property(lambda _: _Unhurried))


class _Unhurried(streams.Event):
    """ZeRO-3 waits only for events that are not over. Those waits limit how far streams can lag."""

    _asked = 0

    def query(self) -> bool:
        self._asked += 1
        return self._asked > MAX_QUERIES


def _patch_reloading(engine: Any) -> None:
    """A checkpoint that the dry run saved has only rank 0's file."""

    @patching.wrap(engine.DeepSpeedEngine, "_get_mp_rank_zero_checkpoint_names", optional=True)
    def names(original: Any, *args: Any, **kwargs: Any) -> list[str]:
        files: list[str] = original(*args, **kwargs)
        return files if any(map(os.path.exists, files[1:])) else files[:1] * len(files)


def _cuda_version() -> tuple[int, ...]:
    return tuple(map(int, (torch.version.cuda or "0.0").split(".")[:2]))


def _load(name: str) -> Any:
    if name in IN_PLACE:
        return _Optimizer()
    if name == "utils":
        return _Utilities()
    raise OomcastError(text("ranks.deepspeed_operator", name=name))


class _Optimizer:
    """Any kernel that is asked for does nothing, and any feature is supported."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return lambda *_, **__: 1

    @staticmethod
    def lamb(parameter: torch.Tensor, *_: Any) -> torch.Tensor:
        return parameter.new_ones(1, dtype=torch.float32)  # the trust ratio


class _Utilities:
    """Older releases compile their own copy of these two."""

    flatten = staticmethod(torch._utils._flatten_dense_tensors)
    unflatten = staticmethod(torch._utils._unflatten_dense_tensors)
