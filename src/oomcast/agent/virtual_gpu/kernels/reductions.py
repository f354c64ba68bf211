"""Sizes the staging buffer of CUDA's reductions, as `ATen/native/cuda/Reduce.cuh` does.

When outputs are few and inputs many, several blocks of threads share each output, and combine their
partial results in that buffer.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import torch

from oomcast.agent.virtual_gpu.journal import Formula
from oomcast.agent.virtual_gpu.machine import machine

BLOCK, WARP = 512, 32  # threads
MIN_VALUES, MAX_VALUES = 16, 256  # that each thread should reduce
# Threads that a multiprocessor holds, by compute capability, where that is not 2048.
RESIDENT_THREADS = {(7, 5): 1024, (8, 6): 1536, (8, 7): 1536, (8, 9): 1536, (12, 0): 1536}


def staging(
    tensor: torch.Tensor, dims: Sequence[int] | int | None, accumulator: int
) -> list[Formula]:
    """Formulas for the bytes of the buffer and of its semaphores, when reducing over `dims`.

    Each is a function of the number of outputs, and of inputs for each output. `accumulator` is the
    bytes of one partial result.
    """
    dims = [dims] if isinstance(dims, int) else dims or range(tensor.dim())
    reduced = {dim % max(tensor.dim(), 1) for dim in dims}
    extents = list(enumerate(tensor.shape))
    inputs = math.prod(extent for dim, extent in extents if dim in reduced)
    outputs = math.prod(extent for dim, extent in extents if dim not in reduced)
    real = [dim for dim, extent in extents if extent > 1]
    if not real or not inputs or not outputs:
        return []
    fastest = min(real, key=tensor.stride)
    along, packed = fastest in reduced, tensor.stride(fastest) == 1
    vector = 1  # how many elements a thread loads at once
    if packed:
        vector = 4 if along else math.gcd(tensor.shape[fastest], 4)
    return [(_sizer(along, vector, accumulator, part), (outputs, inputs)) for part in (0, 1)]


@functools.cache
def _sizer(along: bool, vector: int, accumulator: int, part: int) -> Callable[..., int]:
    """The function in a formula: `part` 0 sizes the buffer, and 1 the semaphores.

    It is cached, so that the same reduction has the very same function in every step.
    """
    return lambda outputs, inputs: _sizes(along, vector, accumulator, outputs, inputs)[part]


@functools.lru_cache(maxsize=4096)
def _sizes(along: bool, vector: int, element: int, outputs: int, inputs: int) -> tuple[int, int]:
    """The bytes of the buffer and of the semaphores, or zeros if one block does each output.

    `along` says that the reduction runs along the dimension that is fastest in memory.
    """
    out_vector = 1 if along else vector
    if along:
        across, down = inputs // vector if inputs >= 128 else inputs, outputs
    else:
        across, down = outputs // vector, inputs
    threads = BLOCK // out_vector
    # Each side of a block is a power of two.
    across, down = (min(1 << max(n, 1).bit_length() - 1, threads) for n in (across, down))
    height = min(down, threads // min(across, WARP))
    width = min(across, threads // height)
    per_thread = _ceil(inputs, width if along else 1)
    if per_thread < min(height * MIN_VALUES, MAX_VALUES):
        return 0, 0
    per_thread = _ceil(inputs, height * (width if along else 1))
    grid = _ceil(outputs // out_vector, 1 if along else width)
    resident = RESIDENT_THREADS.get(machine.gpu_spec.capability, 2048)
    wanted = machine.gpu_spec.multiprocessors * (resident // (width * height))
    if per_thread < MAX_VALUES or not 0 < grid <= wanted:
        return 0, 0
    filling = min(_ceil(wanted, grid), _ceil(per_thread, MIN_VALUES))
    blocks = max(filling, _ceil(per_thread, MAX_VALUES))
    if blocks == 1:
        return 0, 0
    return element * outputs * blocks * (1 if along else width * out_vector), 4 * grid


def _ceil(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)
