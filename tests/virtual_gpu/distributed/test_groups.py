"""Process groups and collectives on the virtual GPU, where rank 0 stands for all ranks."""

import os

import pytest
import torch
import torch.distributed as dist
from on_virtual_gpu import notes, on_gpu

from oomcast.agent.virtual_gpu.tensor.storage_info import is_fake

MIB = 2**20


def join():
    dist.init_process_group("nccl", "tcp://node.invalid:1", rank=0, world_size=4, device_id=0)


@on_gpu()
def test_the_group_says_nccl_and_the_other_ranks_answer_as_this_one_does():
    join()
    count, everyone = torch.tensor([3], device="cuda"), torch.empty(4, dtype=int, device="cuda")
    largest, objects = count.clone(), [None] * 4

    dist.all_gather_into_tensor(everyone, count)
    dist.all_reduce(count, async_op=True).wait()
    dist.all_reduce(largest, dist.ReduceOp.MAX)
    dist.all_gather_object(objects, {"loss": 1})
    dist.barrier(device_ids=[0])
    dist.monitored_barrier(dist.new_group(backend="gloo"))

    assert (dist.get_backend(), dist.get_world_size(dist.new_group([0, 2]))) == ("nccl", 2)
    assert (everyone.tolist(), count.item(), largest.item()) == ([3] * 4, 12, 3)
    assert objects == [{"loss": 1}] * 4
    assert notes("guess") == []


@on_gpu()
def test_a_gather_moves_nothing_and_a_list_costs_a_flat_copy():
    join()
    shard = torch.empty(256 * MIB, device="cuda")
    parts = [torch.empty_like(shard) for _ in range(4)]

    dist.all_gather(parts, shard)

    assert all(map(is_fake, parts))
    assert torch.cuda.memory_allocated() == 5 * 1024 * MIB
    assert torch.cuda.max_memory_allocated() == 9 * 1024 * MIB


@on_gpu()
def test_a_pipeline_makes_the_verdict_unknown():
    join()

    dist.send(torch.ones(3, device="cuda"), 1)

    assert notes("guess") == ["ranks.unlike"]


@on_gpu()
def test_a_missing_rank_is_refused_as_pytorch_refuses_it():
    os.environ.pop("RANK", None)

    with pytest.raises(ValueError, match="RANK"):
        dist.init_process_group("nccl")


@on_gpu(compute=True)
def test_with_real_arithmetic_nccl_becomes_gloo():
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    gathered = torch.zeros(MIB, device="cuda")

    dist.all_gather_into_tensor(gathered, torch.ones(MIB, device="cuda"))
    dist.barrier()

    assert dist.group.WORLD._get_backend(torch.device("cpu")).name() == "gloo"
    assert gathered.sum().item() == MIB
