"""Every private name of PyTorch that the virtual GPU imports, calls or reads.

Two things are left to the other modules. A private function that they *replace* is named there, as
a string beside its replacement, and `patching` reports it if it is missing. And they use the
protocols of tensor subclasses, `__torch_dispatch__` and `__tensor_flatten__`, directly.

tests/virtual_gpu/test_torch_private.py enforces this rule, and fails when a name of either kind
moves in a new release of PyTorch.
"""

from __future__ import annotations

import contextlib
import ctypes
import sys
import warnings
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import _ops, _utils
from torch.nn.modules import module as _module
from torch.nn.parallel import _functions
from torch.utils import _device, _foreach_utils, checkpoint
from torch.utils._python_dispatch import TorchDispatchMode

from oomcast.agent import patching

if TYPE_CHECKING:
    from torch.distributed import Backend, ProcessGroup, Store, Work

_C = torch._C
_CPU = torch.device("cpu")
_FAKE = _C._TorchDispatchModeKey.FAKE

# Patching `torch._C`, the module of functions that are written in C++.


def replace_native(name: str, value: object, *, create: bool = False) -> None:
    """Replace `torch._C.<name>`. `create` allows a name that only CUDA builds have."""
    patching.replace(_C, name, value, create=create)


def wrap_native(name: str, wrapper: Callable[..., object]) -> None:
    """Run `wrapper(original, *args, **kwargs)` in place of `torch._C.<name>`."""
    patching.wrap(_C, name)(wrapper)


# Tensors and storages. The native methods tell the truth, beneath our patches.

TensorBase = _C.TensorBase
NativeGenerator = _C.Generator
storage_of = TensorBase.untyped_storage
native_device: Callable[[torch.Tensor], torch.device] = vars(TensorBase)["device"].__get__
parse_to: Callable[..., tuple[torch.device | None, torch.dtype | None, bool, object]]
parse_to = _C._nn._parse_to


def native_size(storage: torch.UntypedStorage) -> int:
    """The bytes that a storage really spans, whatever size it reports to the job."""
    size: int = _C.StorageBase.nbytes(storage)  # type: ignore[attr-defined]
    return size


def storage_at(address: int, size: int) -> torch.UntypedStorage:
    """A CPU storage over `size` bytes at this address. It does not own them."""
    return _C._construct_storage_from_data_pointer(  # type: ignore[return-value]
        address, _CPU, size
    )


_untrack = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("PyObject_GC_UnTrack", ctypes.pythonapi))


def keep_attributes(storage: torch.UntypedStorage) -> None:
    """Make a storage's Python attributes last for as long as a tensor uses the storage.

    In torch 2.8, for one, the garbage collector cannot see that C++ holds a storage. If Python's
    only reference is from a cycle, such as `torch.save` leaves, it clears the attributes.
    """
    _untrack(storage)


def swap_memory(storage: torch.UntypedStorage, other: torch.UntypedStorage) -> None:
    """Give `storage` the memory of `other`, so that every tensor on it sees the change."""
    swap = storage._swap_data_ptr_  # type: ignore[attr-defined]
    swap(torch.UntypedStorage(0))  # One of the two must be empty.
    swap(other)


def reference_counts(tensor: torch.Tensor) -> tuple[int, int]:
    """How many references C++ holds to a tensor (0 if PyTorch cannot say), and to its storage."""
    count = getattr(tensor, "_use_count", None)
    return count() if count else 0, _C._storage_Use_Count(storage_of(tensor)._cdata)


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._is_view()


def default_device() -> torch.device | None:
    """The device that `torch.set_default_device` has chosen, if any."""
    return getattr(_device, "CURRENT_DEVICE", None)


def check_tensor_grouping() -> None:
    """Group a list of tensors as optimizers do. It raises if PyTorch cannot read our answer."""
    _foreach_utils._group_tensors_by_device_and_dtype([[torch.empty(0)]])


# What `nn.DataParallel` and DeepSpeed copy tensors with.
Broadcast = _functions.Broadcast
take_tensors = _utils._take_tensors
flatten_tensors = _utils._flatten_dense_tensors
unflatten_tensors = _utils._unflatten_dense_tensors


# The stacks of function modes and dispatch modes. Each thread has its own.

without_function_mode = _C.DisableTorchFunction
with_function_mode = _C._EnableTorchFunction
function_mode_is_on = _C._is_torch_function_mode_enabled
push_function_mode = _C._push_on_torch_function_stack
pop_function_mode = _C._pop_torch_function_stack
count_function_modes = _C._len_torch_function_stack

without_dispatch_mode = _C._DisableTorchDispatch
push_dispatch_mode = _C._push_on_torch_dispatch_stack


class DispatchMode(TorchDispatchMode):
    """A `TorchDispatchMode` without the wrapper that imports dynamo and slows every operator."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def pop_dispatch_mode() -> None:
    _C._pop_torch_dispatch_stack(None)


def has_function_mode(mode: torch.overrides.TorchFunctionMode) -> bool:
    return any(_C._get_function_stack_at(i) is mode for i in range(count_function_modes()))


def in_fake_tensor_mode() -> bool:
    """Whether PyTorch's own `FakeTensorMode` is on. Its tensors are not ours, and cost nothing."""
    return _C._get_dispatch_mode(_FAKE) is not None


def has_further_modes() -> bool:
    """Whether a mode is on besides our two and the one that sets the default device."""
    functions = count_function_modes() - (default_device() is not None)
    return functions > 1 or _C._len_torch_dispatch_stack() > 1


# Modules.


def modules_of(module: torch.nn.Module) -> list[torch.nn.Module]:
    """A faster `module.modules()`, which makes no names."""
    found, seen = [module], {id(module)}
    for each in found:
        for child in each._modules.values():
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                found.append(child)
    return found


def own_weights(module: torch.nn.Module) -> Iterable[torch.Tensor]:
    weights = module._parameters
    return [weight for weight in weights.values() if weight is not None] if weights else ()


def has_hooks(module: torch.nn.Module) -> bool:
    forward = module._forward_hooks or module._forward_pre_hooks
    return bool(forward or module._backward_hooks or module._backward_pre_hooks)


def has_global_hooks() -> bool:
    """Whether some hook runs for every module."""
    forward = _module._global_forward_hooks or _module._global_forward_pre_hooks
    return bool(forward or _module._global_backward_hooks or _module._global_backward_pre_hooks)


# Operators and the dispatcher.

OpOverload = _ops.OpOverload  # One signature of an operator, such as `aten.add.Tensor`.
Arguments = tuple[Any, ...]  # An operator's positional arguments. Only its schema knows the types.
DispatchKey = Literal[
    "CPU", "CUDA", "Meta", "AutogradCPU", "AutocastCUDA",
    "CompositeExplicitAutograd", "CompositeImplicitAutograd",
]  # fmt: skip

_Key = _C.DispatchKey
_AUTOCAST = _C.DispatchKeySet(_Key.AutocastCUDA)
_library = torch.library.Library("aten", "IMPL")


def schema(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def has_kernel(op: OpOverload, key: DispatchKey) -> bool:
    """Whether a kernel is registered for exactly this dispatch key."""
    try:
        return _C._dispatch_has_kernel_for_dispatch_key(op.name(), key)
    except RuntimeError:  # The dispatcher does not know TorchScript's operators.
        return False


def python_kernel(op: OpOverload) -> Callable[..., object] | None:
    """The kernel that a library registered from Python for this operator to run on CUDA."""
    name = op.name().replace("::", "/")
    for key in ("CUDA", "CompositeExplicitAutograd"):
        if f"{name}/{key}" in torch.library._impls:
            return kernel(op, key)
    return None


def kernel(op: OpOverload, key: DispatchKey) -> Callable[..., object]:
    """A function that runs the operator's kernel for this key, whatever tensors it is given."""
    dispatch_key = getattr(_Key, key)
    return lambda *args, **kwargs: op._op_dk(dispatch_key, *args, **kwargs)


def decompose(op: OpOverload, *args: object, **kwargs: object) -> object:
    """Run a composite operator by the C++ kernel that a real run uses.

    `op.decompose` would prefer the compiler's decomposition, which allocates differently.
    """
    return op._op_dk(_Key.CompositeImplicitAutograd, *args, **kwargs)


def override(op: OpOverload, key: DispatchKey, function: Callable[..., object]) -> None:
    """Replace an ATen operator's kernel for one dispatch key."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # PyTorch warns that a kernel is being overridden.
        _library.impl(op, function, key)


aten_softmax = torch.ops.aten._softmax
aten_log_softmax = torch.ops.aten._log_softmax
aten_foreach_norm = torch.ops.aten._foreach_norm
aten_math_attention = torch.ops.aten._scaled_dot_product_attention_math
aten_safe_softmax = getattr(torch.ops.aten, "_safe_softmax", torch.ops.aten.softmax)  # from 2.5
aten_grouped_mm = getattr(torch.ops.aten, "_grouped_mm", None)  # only in recent releases


def include_cuda_autocast(included: bool) -> None:
    """Send this thread's operators through CUDA's autocast.

    A real CUDA tensor carries that dispatch key. Ours cannot, so the thread does.
    """
    _C._dispatch_tls_set_dispatch_key_included(_Key.AutocastCUDA, included)


def without_autocast() -> contextlib.AbstractContextManager[object]:
    return _C._ExcludeDispatchKeyGuard(_AUTOCAST)


def disable_torchscript() -> None:
    torch.jit._state.disable()


def disable_mkldnn() -> None:
    _C._set_mkldnn_enabled(False)


# Autograd.


def wrap_autograd_engine(wrapper: Callable[[Any], object]) -> None:
    """Replace the engine that runs every backward pass by `wrapper(engine)`."""
    variable = torch.autograd.Variable
    patching.replace(variable, "_execution_engine", wrapper(variable._execution_engine))


def after_backward(function: Callable[[], None]) -> None:
    """Call `function` at the end of the innermost backward pass that is running."""
    torch.autograd.Variable._execution_engine.queue_callback(function)


def has_gradient_hooks(weight: torch.Tensor) -> bool:
    return bool(weight._backward_hooks or weight._post_accumulate_grad_hooks)


def is_checkpoint_hook(hooks: object) -> bool:
    """Whether these `saved_tensors_hooks` drop what a checkpoint will compute again."""
    return type(hooks) is checkpoint._checkpoint_hook


def last_node() -> int:
    """The sequence number of the autograd node that this thread made last."""
    return _C._autograd._get_sequence_nr() - 1


def running_node() -> int | None:
    """The sequence number of the autograd node whose backward is running, if any is."""
    node = _C._current_autograd_node()
    return None if node is None else int(node._sequence_nr())


# Streams.


def register_stream_classes(stream: type, event: type) -> None:
    """Make these count as PyTorch's abstract stream and event, in releases that have those."""
    bases = sys.modules.get("torch._streambase")
    for name, ours in (("_StreamBase", stream), ("_EventBase", event)):
        if register := getattr(getattr(bases, name, None), "register", None):
            register(ours)


# Process groups. Some builds have no `torch.distributed`, so nothing here is read at import.


def finished_work(result: object = None) -> Work:
    """The handle of a collective that is already over, and whose future holds `result`."""
    future: torch.futures.Future[object] = torch.futures.Future()
    future.set_result(result)
    work: Work = _C._distributed_c10d._create_work_from_future(future)  # type: ignore[attr-defined]
    return work


def register_fake_backend() -> None:
    """Make the backend "fake" available: PyTorch's own process group that connects nowhere."""
    import torch.testing._internal.distributed.fake_pg  # noqa: F401


def set_backend_name(group: ProcessGroup, name: Backend, store: Store) -> None:
    """Choose what `get_backend(group)` answers, if this rank is in the group."""
    groups = torch.distributed.distributed_c10d._world.pg_map
    if group in groups:
        groups[group] = (name, store)


def wait_ops() -> list[OpOverload]:
    """The operators that wait for the result of a functional collective."""
    namespaces = torch.ops._c10d_functional, torch.ops.c10d_functional
    return [space.wait_tensor.default for space in namespaces if hasattr(space, "wait_tensor")]


def python_operand(node: torch.autograd.graph.Node) -> float | None:
    """The Python number in the product or quotient that made this node. None if it was a tensor."""
    operand = getattr(node, "_saved_other", None)
    if isinstance(operand, torch.Tensor):  # The dispatcher wraps a number in a tensor on the host.
        wrapped = operand.dim() == 0 and operand.is_cpu and not operand.requires_grad
        with without_function_mode(), without_dispatch_mode():
            return float(operand) if wrapped else None
    return operand if isinstance(operand, (int, float)) else None


tensor_utilities = _utils  # whose `_rebuild_tensor` makes each tensor that is unpickled


def untyped(storage: torch.TypedStorage) -> torch.UntypedStorage:
    """A typed storage's bytes, without the warning that its public method gives."""
    return storage._untyped_storage


CHOOSE_FOREACH = "_default_to_fused_or_foreach"  # It returns whether to use each of the two.


def modules_that_choose_foreach() -> list[ModuleType]:
    """The optimizers' modules, each of which has imported that function."""
    modules = (module for name, module in sys.modules.items() if name.startswith("torch.optim."))
    return [module for module in modules if hasattr(module, CHOOSE_FOREACH)]
