"""PyTorch's private API, as the virtual GPU uses it. Nothing else in the package calls it."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _device
from torch.utils._python_dispatch import TorchDispatchMode

C = torch._C  # the owner of the native functions that are patched
TensorBase = C.TensorBase
_Key = C.DispatchKey

storage_of = TensorBase.untyped_storage
native_device = TensorBase.device.__get__
without_function_mode = C.DisableTorchFunction
function_mode_is_on = C._is_torch_function_mode_enabled
with_function_mode = C._EnableTorchFunction
without_dispatch_mode = C._DisableTorchDispatch
parse_to = C._nn._parse_to

push_dispatch_mode = C._push_on_torch_dispatch_stack
push_function_mode = C._push_on_torch_function_stack
pop_function_mode = C._pop_torch_function_stack
function_modes = C._len_torch_function_stack

_AUTOCAST = C.DispatchKeySet(_Key.AutocastCUDA)
_library = torch.library.Library("aten", "IMPL")


class DispatchMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:  # that wrapper imports dynamo, and slows every op
        return False


def pop_dispatch_mode() -> None:
    C._pop_torch_dispatch_stack(None)


def has_function_mode(mode: Any) -> bool:
    return any(C._get_function_stack_at(i) is mode for i in range(function_modes()))


def storage_at(address: int, size: int) -> Any:
    return C._construct_storage_from_data_pointer(address, torch.device("cpu"), size)


def swap_memory(storage: Any, other: Any) -> None:
    storage._swap_data_ptr_(torch.UntypedStorage(0))  # one of the two must be empty
    storage._swap_data_ptr_(other)


def owners(tensor: Any) -> tuple[int, int]:
    """How many references C++ holds to a tensor, and to its storage."""
    count = getattr(tensor, "_use_count", None)
    return count() if count else 0, C._storage_Use_Count(storage_of(tensor)._cdata)


def last_node() -> int:
    """The number of the autograd node that this thread made last."""
    return int(C._autograd._get_sequence_nr()) - 1


def running_node() -> int | None:
    node = C._current_autograd_node()
    return None if node is None else int(node._sequence_nr())


def is_view(tensor: Any) -> bool:
    return bool(tensor._is_view())


def default_device() -> Any:
    return getattr(_device, "CURRENT_DEVICE", None)


def is_faking() -> bool:
    return C._get_dispatch_mode(C._TorchDispatchModeKey.FAKE) is not None


def schema(op: Any) -> Any:
    return op._schema


def has_kernel(op: Any, key: str) -> bool:
    try:
        return bool(C._dispatch_has_kernel_for_dispatch_key(op.name(), key))
    except RuntimeError:  # an op of TorchScript's, unknown to the dispatcher
        return False


def python_kernel(op: Any) -> Callable[..., Any] | None:
    """What a library registered from Python for this op to run on CUDA."""
    name = op.name().replace("::", "/")
    for key in ("CUDA", "CompositeExplicitAutograd"):
        if f"{name}/{key}" in torch.library._impls:
            return kernel(op, key)
    return None


def kernel(op: Any, key: str) -> Callable[..., Any]:
    dispatch_key = getattr(_Key, key)
    return lambda *args, **kwargs: op._op_dk(dispatch_key, *args, **kwargs)


def decompose(op: Any, *args: Any, **kwargs: Any) -> Any:
    """By the C++ kernel that a real run uses: `op.decompose` prefers the compiler's own."""
    return op._op_dk(_Key.CompositeImplicitAutograd, *args, **kwargs)


def override(op: Any, key: str, function: Callable[..., Any]) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that a kernel is being overridden
        _library.impl(op, function, key)


def include_cuda_autocast(included: bool) -> None:
    """A CUDA tensor carries this key. Ours cannot, so the thread does."""
    C._dispatch_tls_set_dispatch_key_included(_Key.AutocastCUDA, included)


def without_autocast() -> Any:
    return C._ExcludeDispatchKeyGuard(_AUTOCAST)


def disable_torchscript() -> None:
    torch.jit._state.disable()
