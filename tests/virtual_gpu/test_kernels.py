"""The virtual GPU allocates what CUDA's kernels and autocast would."""

import pytest
import torch
from on_virtual_gpu import on_gpu
from torch.nn import functional

MIB = 2**20


def fake(*shape, dtype=torch.float32, grad=False):
    return torch.empty(*shape, dtype=dtype, device="cuda", requires_grad=grad)


def peak_of(function):
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    function()
    return torch.cuda.max_memory_allocated() - before


@on_gpu()
def test_autocast_follows_the_lists_of_cuda_and_caches_weights():
    layer, states = torch.nn.Linear(2048, 2048, bias=False).cuda(), fake(8, 2048)
    with torch.autocast("cuda", torch.bfloat16):
        output = layer(states)
        assert peak_of(lambda: layer(states)) < MIB  # the cast weight is 8 MiB
        assert output.dtype is torch.bfloat16
        wide = output.softmax(-1), output.sum(), output.pow(2), output.exp()
        assert {tensor.dtype for tensor in wide} == {torch.float32}
        assert torch.nn.Linear(2, 2)(torch.ones(2)).dtype is torch.float32  # on the host


@on_gpu()
def test_dropout_keeps_a_boolean_mask_and_does_nothing_at_zero():
    states = fake(4 * MIB, grad=True)
    assert peak_of(lambda: functional.dropout(states, 0.1)) == 20 * MIB
    assert peak_of(lambda: functional.dropout(states, 0.0)) == 0
    with torch.inference_mode():
        assert peak_of(lambda: functional.dropout(states, 0.1)) == 20 * MIB


@on_gpu()
def test_softmax_widens_float16_without_a_copy_but_not_bfloat16():
    for dtype, needed in ((torch.float16, 16 * MIB), (torch.bfloat16, 32 * MIB)):
        scores = fake(2048, 2048, dtype=dtype)
        assert peak_of(lambda scores=scores: scores.softmax(-1, dtype=torch.float32)) == needed


@on_gpu()
def test_a_reduction_has_the_staging_buffer_that_an_h100_showed():
    rows = fake(2000, 1024)
    assert peak_of(lambda: rows.sum(0)) == 4096 + 16 * MIB + 512
    assert peak_of(lambda: rows.sum(1)) == 8192


@on_gpu("a100-80gb")
def test_flash_attention_splits_the_keys_only_when_the_gpu_would_be_idle():
    def scratch(batch):
        query = fake(batch, 3, 1024, 128, dtype=torch.bfloat16)
        peak = peak_of(lambda: functional.scaled_dot_product_attention(query, query, query))
        return round(peak / (query.numel() * 2))

    # 48 blocks on 216 slots: four parts use 89% of them, and each has a float32 copy of the result.
    assert (scratch(1), scratch(8)) == (1 + 4 * 2, 1)


@on_gpu()
def test_efficient_attention_sums_large_heads_in_a_float32_buffer():
    def copies(size):
        query = fake(4, 4, 1024, size, dtype=torch.bfloat16)
        mask = fake(4, 1, 1024, 1024, dtype=torch.bfloat16)
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.EFFICIENT_ATTENTION):
            peak = peak_of(
                lambda: functional.scaled_dot_product_attention(query, query, query, mask)
            )
        return round(peak / (query.numel() * 2))

    assert (copies(128), copies(256)) == (1, 3)


@on_gpu()
def test_gradients_of_a_tensor_that_is_used_twice_are_added_in_place():
    states = fake(4 * MIB, grad=True)
    loss = (states * 2).sum() + (states * 3).sum()
    assert peak_of(loss.backward) < 33 * MIB


@on_gpu()
def test_forward_and_backward_each_keep_a_cublas_workspace():
    weight = fake(8, 8, grad=True)
    (weight @ weight).sum().backward()
    assert torch.cuda.memory_allocated() == 64 * MIB + 1024


@pytest.mark.parametrize(
    ("gpu_spec", "dtype", "masked", "groups", "kernel"),
    [
        ("h100", "bfloat16", True, 1, "cudnn"),
        ("4090", "bfloat16", False, 4, "flash"),
        ("4090", "bfloat16", True, 1, "efficient"),
        ("4090", "float32", False, 4, "math"),
        ("t4", "float16", False, 1, "efficient"),
        ("t4", "float16", False, 4, "math"),
        ("v100", "bfloat16", False, 1, "math"),
    ],
)
@on_gpu()
def test_the_attention_kernel_follows_the_gpu(gpu_spec, dtype, masked, groups, kernel):
    from oomcast.agent.virtual_gpu.machine import machine

    query = fake(1, 8, 2001, 64, dtype=getattr(torch, dtype), grad=True)
    key = query[:, : 8 // groups]
    mask = torch.ones(2001, 2001, dtype=torch.bool, device="cuda") if masked else None
    attend = functional.scaled_dot_product_attention
    peak = peak_of(lambda: attend(query, key, key, mask, enable_gqa=True).sum().backward())
    assert machine.attention_kernels == {kernel}
    assert (peak > 8 * 2001 * 2001 * 4) == (kernel == "math")


@on_gpu()
def test_an_attention_mask_can_have_a_gradient():
    query = fake(2, 8, 64, 64, dtype=torch.bfloat16)
    bias = fake(1, 8, 64, 64, dtype=torch.bfloat16, grad=True)
    functional.scaled_dot_product_attention(query, query, query, bias).sum().backward()
    assert bias.grad.shape == bias.shape and bias.grad.is_cuda


def gradients(device):
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(64, 4, 128, dropout=0.0, batch_first=True).to(device)
    mask = torch.nn.Transformer.generate_square_subsequent_mask(33).to(device)
    layer(torch.randn(3, 33, 64).to(device), mask)[..., 0].sum().backward()
    return [parameter.grad.flatten().tolist() for parameter in layer.parameters()]


@on_gpu(compute=True)
def same_gradients(expected):
    for ours, theirs in zip(gradients("cuda"), expected, strict=True):
        torch.testing.assert_close(torch.tensor(ours), torch.tensor(theirs), atol=1e-4, rtol=1e-4)


def test_with_computation_on_the_numbers_are_those_of_the_cpu():
    same_gradients(expected=gradients("cpu"))


@on_gpu(compute=True, memory_limit=64 * MIB)
def test_with_computation_on_the_limit_raises_and_the_gpu_recovers():
    kept = torch.ones(10 * MIB, device="cuda")
    with pytest.raises(torch.OutOfMemoryError, match=r"Tried to allocate 40\.00 MiB"):
        kept * 2
    del kept
    assert torch.ones(15 * MIB, device="cuda").sum() == 15 * MIB


@on_gpu()
def test_a_gradient_is_traced_to_the_line_that_ran_in_forward():
    import inspect

    from oomcast.agent.virtual_gpu.tensor.storage_info import info_of

    states = fake(MIB, grad=True)
    output, line = states.sin(), inspect.currentframe().f_lineno
    output.sum().backward()
    assert info_of(states.grad).allocation.site == (__file__, line)
