"""A newer torch that stands in for the job's own behaves as that one did, where memory shows it."""

import importlib.metadata
import os

import pytest
import torch
from on_virtual_gpu import notes, on_gpu


def kernel_for(**options):
    from oomcast.agent.virtual_gpu.machine import machine

    heads = torch.ones(1, 2, 64, options.pop("size", 64), dtype=torch.float16, device="cuda")
    machine.attention_kernels.clear()
    torch.nn.functional.scaled_dot_product_attention(heads, heads, heads, **options)
    return machine.attention_kernels.pop()


@on_gpu("A100", reported_torch="2.0.1")
def test_torch_2_0_has_no_fused_kernel_for_a_mask():
    mask = torch.ones(64, 64, dtype=torch.bool, device="cuda")

    assert torch.__version__ == "2.0.1"
    assert (kernel_for(), kernel_for(size=256)) == ("flash", "efficient")
    assert kernel_for(attn_mask=mask) == "math"


@on_gpu("A100", reported_torch="2.0.1")
def test_flash_attention_of_that_day_unpads_into_four_results():
    from flash_attn.bert_padding import unpad_input

    assert len(unpad_input(torch.ones(2, 4, 8), torch.ones(2, 4, dtype=torch.int64))) == 4


def flash_attn_version(own):
    os.environ["OOMCAST_FLASH_ATTN"] = own
    return importlib.metadata.version("flash-attn")


@on_gpu("A100", reported_torch="2.1.0")
def test_an_old_flash_attn_stays_as_it_is():
    assert flash_attn_version("2.0.4") == "2.0.4"


@pytest.mark.parametrize(("own", "forecast"), [("2.0.4", "2.3.6"), ("2.5.8", "2.5.8")])
@on_gpu("A100", reported_torch="2.1.0", installs_flash_attn=True)
def test_a_fix_upgrades_only_a_flash_attn_that_transformers_refuses(own, forecast):
    assert flash_attn_version(own) == forecast


@on_gpu(reported_torch="1.13.1")
def test_torch_1_13_keeps_its_gradients_and_lacks_what_came_later():
    from torch._six import inf

    model = torch.nn.MultiheadAttention(64, 2).cuda()
    rows = torch.ones(8, 2, 64, device="cuda")
    model(rows, rows, rows, need_weights=False)[0].sum().backward()
    optimizer = torch.optim.AdamW(model.parameters())
    optimizer.step()
    optimizer.zero_grad()

    assert all(weight.grad is not None for weight in model.parameters()) and inf > 0
    assert not hasattr(torch, "compile")
    assert not hasattr(torch.nn.functional, "scaled_dot_product_attention")


@on_gpu()
def test_a_causal_mask_that_is_cut_from_ones_keeps_its_values():
    class Model(torch.nn.Module):
        def forward(self):
            hidden = torch.ones(2, 256, 256, device="cuda").tril_() < 0.5
            return int(hidden.sum())

    assert Model()() == 256 * 255 and notes() == []


@on_gpu(gpus=2)
def test_a_device_context_names_its_gpu():
    assert torch.cuda.get_device_capability(torch.cuda.device(1)) == (9, 0)


@on_gpu()
def test_an_update_in_place_that_only_cuda_has_is_not_the_jobs_fault():
    library = torch.library.Library("only_cuda", "DEF")
    library.define("update(Tensor(a!) state) -> ()")

    torch.ops.only_cuda.update(torch.ones(1, device="cuda"))
    with pytest.raises(NotImplementedError):
        torch.ops.only_cuda.update(torch.ones(1))


@on_gpu()
def test_a_weight_whose_bytes_were_not_saved_loads_as_a_fake_one():
    from oomcast.agent.virtual_gpu.tensor.storage_info import is_fake

    short = torch.ones(4)._typed_storage()

    assert is_fake(torch._utils._rebuild_tensor(short, 0, (512, 512), (512, 1)))
    assert torch._utils._rebuild_tensor(short, 2, (2,), (1,)).tolist() == [1, 1]
