"""Which device a tensor is on, and is charged to, on the virtual GPU."""

import copy
import threading

import pytest
import torch
from on_virtual_gpu import on_gpu

MIB = 2**20
allocated = torch.cuda.memory_allocated


@on_gpu()
def test_every_way_to_a_gpu_says_cuda_and_is_charged():
    anchor, host = torch.zeros(0, device="cuda"), torch.ones(MIB // 4)
    ways = [
        lambda: host.cuda(),
        lambda: host.to(0),
        lambda: host.to(device=torch.device(0), non_blocking=True),
        lambda: host.to(anchor),
        lambda: host.type_as(anchor),
        lambda: host.type(torch.cuda.FloatTensor),
        lambda: torch.cuda.FloatTensor(MIB // 4),
        lambda: torch.rand(MIB // 4, device="cuda", generator=torch.Generator("cuda")),
        lambda: torch.zeros_like(host, device="cuda"),
        lambda: torch.as_tensor(host, device="cuda"),
        lambda: torch.tensor(host.tolist(), device="cuda:0"),
        lambda: anchor.new_ones(MIB // 4),
        lambda: anchor.new(MIB // 4),
        lambda: anchor.new_tensor(host.tolist()),
        lambda: anchor.clone().resize_(MIB // 4),
        lambda: torch.add(host.cuda(), 1, out=anchor.clone()),
        lambda: copy.deepcopy(host.cuda()),
        lambda: torch.nn.Parameter(host).to(torch.accelerator.current_accelerator()),
    ]
    for index, way in enumerate(ways):
        tensor = way()
        assert (tensor.device, allocated()) == (torch.device("cuda:0"), MIB), index
        del tensor
        assert allocated() == 0, index


@on_gpu()
def test_the_host_stays_real_and_uncharged():
    on_device = torch.ones(3, device="cuda")
    assert torch.randperm(5_000_000).max() == 4_999_999
    assert torch.zeros(2**20).add_(2).sum() == 2**21
    assert torch.full((2,), on_device[0]).is_cpu and on_device.new_zeros(2, device="cpu").is_cpu
    assert allocated() == 512


@on_gpu()
def test_the_default_device_and_threads_reach_the_gpu():
    made = []
    with torch.device("cuda"):
        made += [torch.nn.Linear(8, 8).weight, torch.tensor([1.0])]
    thread = threading.Thread(target=lambda: made.append(torch.ones(8, device="cuda") * 2))
    thread.start()
    thread.join()
    assert [tensor.is_cuda for tensor in made] == [True] * 3


@on_gpu(gpus=2)
def test_what_cuda_refuses_is_refused():
    first = torch.ones(4, device="cuda:0")
    for other in (torch.ones(4), torch.ones(4, device="cuda:1")):
        with pytest.raises(RuntimeError, match="same device"):
            first + other
    with pytest.raises(TypeError, match="numpy"):
        first.numpy()
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        first.to("cuda:2")
    assert (first * torch.tensor(2.0))[torch.tensor([0])].tolist() == [2.0]


@on_gpu(gpus=2)
def test_a_gradient_goes_back_to_the_gpu_that_its_tensor_came_from():
    weight = torch.ones(MIB, device="cuda:0", requires_grad=True)
    (weight.to(1) * 2).sum().backward()
    assert weight.grad.device.index == 0
    assert (allocated(0), allocated(1)) == (8 * MIB, 0)


@on_gpu(gpus=4)
def test_data_parallel_gathers_every_output_on_the_first_gpu():
    model = torch.nn.DataParallel(torch.nn.Linear(256, 2**14, bias=False).cuda())
    output = model(torch.ones(4096, 256, device="cuda"))
    output.sum().backward()
    peaks = [torch.cuda.max_memory_allocated(gpu) for gpu in range(4)]
    assert output.shape == (4096, 2**14) and model.module.weight.grad.device.index == 0
    assert peaks[1] == peaks[2] == peaks[3] and peaks[0] >= peaks[1] + 192 * MIB


@on_gpu(gpus=2)
def test_data_parallel_makes_zero_gradients_for_frozen_weights_on_each_gpu():
    frozen = torch.nn.Embedding(2**18, 256).requires_grad_(False)
    model = torch.nn.DataParallel(torch.nn.Sequential(frozen, torch.nn.LayerNorm(256)).cuda())
    model(torch.ones(2, 4, dtype=torch.int64, device="cuda")).sum().backward()
    copies = [torch.cuda.max_memory_allocated(gpu) // (256 * MIB) for gpu in range(2)]
    assert copies[0] >= 3 and copies[1] in (1, 2)


@on_gpu()
def test_a_storage_is_freed_and_regained_by_resizing():
    storage = torch.empty(MIB, device="cuda").untyped_storage()
    storage.resize_(0)
    assert (storage.size(), allocated()) == (0, 0)
    storage.resize_(8 * MIB)
    assert (storage.size(), allocated()) == (8 * MIB, 8 * MIB)


@on_gpu()
def test_tensors_larger_than_ram_exist_and_the_process_can_still_fork():
    huge = torch.zeros(2**37, device="cuda"), torch.nn.Linear(2**18, 2**18)
    loader = torch.utils.data.DataLoader(range(4), batch_size=2, num_workers=1, pin_memory=True)
    torch.multiprocessing.current_process().daemon = False
    torch.multiprocessing.set_start_method("fork", force=True)
    assert [batch.tolist() for batch in loader] == [[0, 1], [2, 3]]
    assert allocated() == 4 * huge[0].numel()


@on_gpu()
def test_activations_that_a_hook_offloads_leave_the_gpu():
    states = torch.ones(MIB, device="cuda", requires_grad=True)
    with torch.autograd.graph.save_on_cpu(pin_memory=True):
        loss = states.exp().sin().sum()
    assert allocated() == 4 * MIB + 512
    loss.backward()
    assert states.grad.is_cuda


@on_gpu()
def test_packed_sequences_and_ctc_take_their_lengths_from_the_host():
    rnn, lengths = torch.nn.utils.rnn, torch.tensor([50, 30])
    packed = rnn.pack_padded_sequence(torch.rand(50, 2, 99, device="cuda"), lengths)
    states = rnn.pad_packed_sequence(torch.nn.GRU(99, 99).cuda()(packed)[0])[0]
    targets = torch.ones(2, 5, dtype=torch.int64, device="cuda")
    loss = torch.nn.functional.ctc_loss(states, targets, lengths, torch.tensor([5, 5]))
    loss.backward()
    assert states.shape == (50, 2, 99) and loss.is_cuda


@on_gpu()
def test_each_stream_has_its_own_pool():
    torch.empty(MIB, device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.empty(MIB, device="cuda")
    assert torch.cuda.memory_reserved() == 40 * MIB
    torch.cuda.empty_cache()
    assert torch.cuda.memory_stats()["reserved_bytes.all.current"] == 0


@on_gpu()
def test_allocator_settings_are_read_at_the_first_allocation():
    import os

    torch.cuda.is_available()
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "roundup_power2_divisions:2"
    kept = torch.empty(9 * MIB, dtype=torch.uint8, device="cuda")
    assert allocated() == 12 * MIB and kept.is_cuda


@on_gpu()
def test_the_rest_of_the_cuda_surface_answers():
    with torch.cuda.device(0), torch.cuda.nvtx.range("step"), torch.random.fork_rng():
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        end.record()
        torch.cuda.synchronize()
    assert start.elapsed_time(end) > 0
    assert isinstance(torch.cuda.current_stream(), (torch.cuda.Stream, torch.Stream))
    assert torch.cuda.get_device_capability() == (9, 0) and "H100" in torch.cuda.get_device_name()
    assert torch.accelerator.device_count() == 1 and torch.get_device_module() is torch.cuda
    assert "cuda:0" in repr(torch.ones(2).cuda()) and f"{torch.ones(()).cuda():.1f}" == "1.0"
    assert "Allocated memory" in torch.cuda.memory_summary()
