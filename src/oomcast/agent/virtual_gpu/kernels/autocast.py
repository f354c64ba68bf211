"""CUDA's autocast, written again in Python. PyTorch's own casts only real CUDA tensors."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable

import torch

from oomcast.agent import patching
from oomcast.agent.virtual_gpu import torch_private
from oomcast.agent.virtual_gpu.tensor.storage_info import gpu_of, tensors_in
from oomcast.agent.virtual_gpu.thread_state import HOST
from oomcast.agent.virtual_gpu.torch_private import OpOverload

# The operators under each of the four policies of `ATen/autocast_mode.h`.
LOWER_PRECISION = """_convolution conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d
conv_transpose3d convolution prelu addmm addmv addr matmul einsum mm mv linalg_vecdot linear addbmm
baddbmm bmm chain_matmul linalg_multi_dot lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell
scaled_dot_product_attention"""
FLOAT32 = """acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan pow
softplus layer_norm native_layer_norm rms_norm group_norm frobenius_norm nuclear_norm
cosine_similarity poisson_nll_loss cosine_embedding_loss nll_loss nll_loss2d hinge_embedding_loss
kl_div l1_loss smooth_l1_loss huber_loss mse_loss margin_ranking_loss multilabel_margin_loss
soft_margin_loss triplet_margin_loss multi_margin_loss binary_cross_entropy_with_logits dist pdist
cdist renorm logsumexp norm upsample_nearest1d upsample_nearest2d upsample_nearest3d
_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d upsample_linear1d
upsample_bilinear2d _upsample_bilinear2d_aa upsample_trilinear3d upsample_bicubic2d
_upsample_bicubic2d_aa"""
FLOAT32_RESULT = "prod softmax log_softmax cumprod cumsum linalg_vector_norm linalg_matrix_norm sum"
WIDEST = (
    "addcdiv addcmul atan2 bilinear cross dot vdot grid_sampler index_put tensordot scatter_add"
)

# Each weight and its cast, by the weight's id. They last until the outermost autocast block ends.
_cached_casts: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
blocks_ended = 0  # how often that has happened
# A policy changes an operator's arguments in place.
Policy = Callable[[OpOverload, list[object], dict[str, object]], None]


def install() -> None:
    policies = {
        LOWER_PRECISION: _lower,
        FLOAT32: _float32,
        FLOAT32_RESULT: _float32_result,
        WIDEST: _widest,
    }
    for names, policy in policies.items():
        for name in names.split():
            packet = getattr(torch.ops.aten, name, None)
            for overload in packet.overloads() if packet else ():
                op = getattr(packet, overload)
                # The installed release's own list decides which operators are cast.
                if torch_private.has_kernel(op, "AutocastCUDA"):
                    torch_private.override(op, "AutocastCUDA", functools.partial(_run, op, policy))

    @patching.wrap(torch, "clear_autocast_cache")
    def _(original: Callable[..., None]) -> None:
        global blocks_ended
        blocks_ended += 1
        _cached_casts.clear()
        original()


def dtype() -> torch.dtype:
    """The lower precision that CUDA's autocast casts to now."""
    if hasattr(torch, "get_autocast_dtype"):
        return torch.get_autocast_dtype("cuda")
    return torch.get_autocast_gpu_dtype()


def cached_casts(start: int = 0) -> list[torch.Tensor]:
    """The casts of weights that will be freed when the outermost autocast block ends, in order."""
    return [cast for _, cast in itertools.islice(_cached_casts.values(), start, None)]


def count_casts() -> int:
    return len(_cached_casts)


def cache(tensor: torch.Tensor) -> None:
    """Keep a tensor for as long as those casts."""
    _cached_casts[id(tensor)] = tensor, tensor


def _run(op: OpOverload, policy: Policy, *args: object, **kwargs: object) -> object:
    with torch_private.without_autocast(), torch_private.without_function_mode():
        values = list(args)
        policy(op, values, kwargs)
        return op(*values, **kwargs)


def _eligible(value: object) -> bool:
    """Whether autocast may cast this argument: a float tensor on a GPU, but not a float64 one."""
    return (
        isinstance(value, torch.Tensor)
        and value.is_floating_point()
        and value.dtype is not torch.float64
        and gpu_of(value) != HOST
    )


def _cast(value: object, to: torch.dtype) -> object:
    """Cast one argument. The cast of a trainable weight is cached, as in PyTorch."""
    if isinstance(value, list):
        return [_cast(item, to) for item in value]
    if not isinstance(value, torch.Tensor) or value.dtype is to or not _eligible(value):
        return value
    weight = value.dtype is torch.float32 and value.requires_grad and value.is_leaf
    if not weight or torch_private.is_view(value) or not torch.is_autocast_cache_enabled():
        return value.to(to)
    if id(value) not in _cached_casts:
        _cached_casts[id(value)] = value, value.to(to)
    return _cached_casts[id(value)][1]


def _cast_all(values: list[object], to: torch.dtype) -> None:
    for index in reversed(range(len(values))):  # the order in which C++ evaluates them
        values[index] = _cast(values[index], to)


def _lower(op: OpOverload, values: list[object], kwargs: dict[str, object]) -> None:
    _cast_all(values, dtype())


def _float32(op: OpOverload, values: list[object], kwargs: dict[str, object]) -> None:
    _cast_all(values, torch.float32)


def _float32_result(op: OpOverload, values: list[object], kwargs: dict[str, object]) -> None:
    """Ask for a float32 result, unless the caller named a dtype. The input is not cast."""
    named = any(isinstance(value, torch.dtype) for value in (*values, *kwargs.values()))
    if not named and _eligible(values[0]):
        if (
            values[-1] is None
            and torch_private.schema(op).arguments[len(values) - 1].name == "dtype"
        ):
            values.pop()
        kwargs["dtype"] = torch.float32


def _widest(op: OpOverload, values: list[object], kwargs: dict[str, object]) -> None:
    """Cast all the arguments to float32 if any of them is float32."""
    wide = any(t.dtype is torch.float32 and _eligible(t) for t in tensors_in(values))
    _cast_all(values, torch.float32 if wide else dtype())
