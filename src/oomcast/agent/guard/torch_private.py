"""Every private torch API that the guard uses. A test calls each, and fails when one moves."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode


def subclass(kind: type, tensor: Any) -> Any:
    return torch.Tensor._make_subclass(kind, tensor)


def plain_functions() -> Any:
    return torch._C.DisableTorchFunctionSubclass()


def map_type(kind: type, function: Callable[[Any], Any], tree: Any) -> Any:
    return _pytree.tree_map_only(kind, function, tree)


def version(tensor: Any) -> int:
    """Rises with each change in place."""
    return 0 if tensor.is_inference() else int(tensor._version)


def base(tensor: Any) -> Any:
    return tensor if tensor._base is None else tensor._base


def updates_in_backward(parameter: Any) -> bool:
    """Whether something acts on each gradient as it arrives, as LOMO and layer-wise GaLore do."""
    return bool(getattr(parameter, "_post_accumulate_grad_hooks", None))


def uses_tf32() -> bool:
    matmul = torch.backends.cuda.matmul
    precision = getattr(matmul, "fp32_precision", None)  # from torch 2.9
    return bool(matmul.allow_tf32 if precision is None else precision == "tf32")


def when_cuda_starts(action: Callable[[], None]) -> None:
    torch.cuda._lazy_call(action)


def allocator_setters() -> list[tuple[Any, str]]:
    places = [
        (torch._C, "_accelerator_setAllocatorSettings"),
        (torch.cuda.memory, "_set_allocator_settings"),
    ]
    return [(owner, name) for owner, name in places if hasattr(owner, name)]


def configure_allocator(settings: str) -> None:
    getattr(*allocator_setters()[0])(settings)


def collectives_issued(excluding: Any) -> int:
    """How many collectives this rank has started so far, in all its groups but one."""
    count = 0
    for group in torch.distributed.distributed_c10d._world.pg_map:
        if group is not excluding:
            with contextlib.suppress(RuntimeError):  # a backend that does not count
                count += group._get_sequence_number_for_group()
    return count


@contextlib.contextmanager
def refusing_collectives(error: Callable[[], Exception]) -> Iterator[None]:
    class Refusal(TorchDispatchMode):
        def __torch_dispatch__(self, func: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
            if "c10d" in func.namespace:
                raise error()
            return func(*args, **(kwargs or {}))

    with Refusal():
        yield


def shared_store() -> Any:
    store = torch.distributed.distributed_c10d._get_default_store()
    return store.clone() if hasattr(store, "clone") else store


class Reducer:
    """DDP's gradient reducer."""

    def __init__(self, ddp: Any) -> None:
        self._ddp = ddp

    @property
    def predictable(self) -> bool:
        """Whether a backward pass issues exactly one collective for each bucket."""
        return not getattr(self._ddp, "_comm_hooks", None)

    def exchange_before_forward(self) -> None:
        """The collectives that DDP would issue at the start of a step's first forward pass."""
        self._ddp.reducer._rebuild_buckets()
        if self._ddp.will_sync_module_buffers():
            self._ddp._sync_buffers()

    def expect(self, root: Any) -> None:
        """Makes the backward pass from `root` reduce the gradients."""
        self._ddp.reducer.prepare_for_forward()
        self._ddp.reducer.prepare_for_backward([root])
        self._ddp.require_forward_param_sync = True

    def complete(self, issued: int) -> None:
        """Issues, with zeros, the collectives of a backward pass that stopped after `issued`."""
        reducer = self._ddp.reducer
        buckets = reducer._get_zeros_like_grad_buckets()
        for micro_batch in [reducer._run_comm_hook(bucket) for bucket in buckets[issued:]]:
            micro_batch.wait()
        if self._ddp.find_unused_parameters and issued <= len(buckets):
            self._ddp.process_group.allreduce([reducer._get_local_used_map()]).wait()

    def reset(self) -> None:
        self._ddp.reducer._reset_state()
