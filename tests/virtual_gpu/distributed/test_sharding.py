"""The real DDP, FSDP and ZeRO on four GPUs, with 256 MiB of weights in four layers."""

import os

import pytest
import torch
import torch.distributed as dist
from on_virtual_gpu import on_gpu, records

from oomcast.agent.virtual_gpu.machine import machine
from oomcast.common.capture.job import HostMemory
from oomcast.common.errors import OomcastError

MIB = 2**20
WEIGHTS, LAYER, WORKSPACES = 256, 64, 64


def join():
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="4", LOCAL_WORLD_SIZE="4")
    dist.init_process_group("nccl")


def network():
    return torch.nn.Sequential(*(torch.nn.Linear(4096, 4096, bias=False) for _ in range(4)))


def train(model):
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for _ in range(2):
        model(torch.ones(1, 4096, device="cuda")).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    return optimizer


def held():
    return round(torch.cuda.memory_allocated() / MIB) - WORKSPACES


def ram():
    return [record for record in records if isinstance(record, HostMemory)][-1]


@pytest.mark.parametrize("view", [False, True])
@on_gpu()
def test_ddp_keeps_buckets_as_large_as_the_gradients(view):
    join()
    model = torch.nn.parallel.DistributedDataParallel(
        network().cuda(), gradient_as_bucket_view=view
    )
    assert torch.cuda.memory_allocated() == 2 * WEIGHTS * MIB

    optimizer = train(model)

    assert held() == 4 * WEIGHTS, optimizer
    assert ram().loading == WEIGHTS * MIB


@on_gpu()
def test_fsdp_1_saves_state_that_lies_on_other_ranks_and_is_charged_for_the_gather():
    from torch.distributed.fsdp import FullyShardedDataParallel as Sharded

    join()
    model = Sharded(network(), device_id=0, use_orig_params=True)
    optimizer = train(model)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()

    state = Sharded.optim_state_dict(model, optimizer)["state"]

    assert [entry["exp_avg"].shape for entry in state.values()] == [(4096, 4096)] * 4
    assert torch.cuda.max_memory_allocated() - before >= WEIGHTS * MIB


@on_gpu()
def test_fsdp_2_holds_a_quarter_and_writes_a_sharded_checkpoint(tmp_path):
    from torch.distributed import checkpoint
    from torch.distributed.fsdp import fully_shard

    from oomcast.agent.sandbox import sparse_files

    sparse_files.install()
    join()
    model = network()
    for module in (*model, model):
        fully_shard(module)

    optimizer = train(model)
    checkpoint.save(model.state_dict(), checkpoint_id=tmp_path)

    assert held() == 3 * WEIGHTS // 4, optimizer
    assert model[0].weight.full_tensor().shape == (4096, 4096)
    shard = (tmp_path / "__0_0.distcp").stat()
    assert (shard.st_size // MIB, shard.st_blocks * 512 // MIB) == (WEIGHTS // 4, 0)
    checkpoint.load(model.state_dict(), checkpoint_id=tmp_path)


def zero(model, **options):
    import deepspeed

    config = {"train_micro_batch_size_per_gpu": 1, "bf16": {"enabled": True}}
    config["optimizer"] = {"type": "AdamW", "params": {"lr": 1e-3}}
    config["zero_optimization"] = {"reduce_bucket_size": 1024, **options}
    engine, *_ = deepspeed.initialize(model=model, config=config)
    machine.journal.phase = "forward"
    for _ in range(2):
        engine.backward(engine(torch.ones(1, 4096, device="cuda", dtype=torch.bfloat16)).sum())
        engine.step()
    return engine


@on_gpu()
def test_zero_2_offload_moves_master_weights_gradients_and_moments_to_the_host():
    from deepspeed.ops.op_builder import AsyncIOBuilder

    join()

    engine = zero(network(), stage=2, offload_optimizer={"device": "cpu"})

    assert type(engine.optimizer.optimizer).__name__ == "DeepSpeedCPUAdam"
    assert held() == (WEIGHTS + LAYER) // 2  # and a buffer for the largest gradient
    assert WEIGHTS <= ram().training / MIB <= 1.25 * WEIGHTS  # four copies of a quarter
    with pytest.raises(OomcastError, match="NVMe"):
        AsyncIOBuilder().load()


@on_gpu()
def test_zero_3_shards_as_it_builds_and_gathers_whole_layers_to_save(tmp_path):
    import deepspeed

    from oomcast.agent.sandbox import sparse_files

    sparse_files.install()
    join()
    with deepspeed.zero.Init(dtype=torch.bfloat16):
        model = network()
    assert torch.cuda.memory_allocated() == WEIGHTS // 8 * MIB
    engine = zero(model, stage=3, stage3_gather_16bit_weights_on_model_save=True)
    before, machine.journal.phase = torch.cuda.memory_allocated(), "checkpoint"
    torch.cuda.reset_peak_memory_stats()

    engine.save_16bit_model(tmp_path)

    assert type(engine.optimizer.optimizer).__name__ == "FusedAdam"
    assert torch.cuda.max_memory_allocated() - before == LAYER // 2 * MIB
    assert ram().saving == WEIGHTS // 2 * MIB
    engine.save_checkpoint(tmp_path)
    assert engine.load_checkpoint(tmp_path)[0]
