"""The model of PyTorch's caching allocator: rounding, reuse, streams and failures."""

import random

import pytest

from oomcast.common.allocator import Allocator, OutOfMemory, Settings, settings_text
from oomcast.common.allocator.core import UNCACHED
from oomcast.common.errors import InputError

MIB = 2**20


def make(text="", capacity=1024 * MIB, limit=None):
    return Allocator(Settings.parse(text), capacity, limit)


@pytest.mark.parametrize(
    ("size", "allocated", "reserved"),
    [(1, 512, 2 * MIB), (MIB + 1, MIB + 512, 20 * MIB), (11 * MIB + 1, 12 * MIB, 12 * MIB)],
)
def test_rounds_blocks_and_segments(size, allocated, reserved):
    allocator = make()
    allocator.malloc(size)
    assert (allocator.allocated, allocator.reserved) == (allocated, reserved)


def test_failure_names_the_segment_and_counts_one_retry():
    allocator = make(capacity=19 * MIB)
    with pytest.raises(OutOfMemory) as caught:
        allocator.malloc(2 * MIB)
    assert (caught.value.requested, allocator.retries, allocator.reserved) == (20 * MIB, 1, 0)


def test_a_block_is_reused_only_on_its_own_stream():
    allocator = make()
    allocator.free(allocator.malloc(64 * MIB, stream=1))
    allocator.malloc(64 * MIB)
    assert allocator.reserved == 128 * MIB


def test_memory_taken_from_the_driver_gets_nothing_from_the_cache_and_leaves_nothing_in_it():
    allocator = make(capacity=100 * MIB)
    allocator.free(allocator.malloc(64 * MIB))
    with pytest.raises(OutOfMemory):
        allocator.malloc(40 * MIB, stream=UNCACHED)

    handle = allocator.malloc(30 * MIB, stream=UNCACHED)
    assert (allocator.allocated, allocator.reserved) == (30 * MIB, 94 * MIB)
    allocator.free(handle)
    assert (allocator.allocated, allocator.reserved) == (0, 64 * MIB)


@pytest.mark.parametrize(("keep_up", "reserved"), [(False, 128 * MIB), (True, 64 * MIB)])
def test_a_block_used_on_another_stream_waits_for_it(keep_up, reserved):
    allocator = make()
    allocator.streams_keep_up = keep_up
    handle = allocator.malloc(64 * MIB)
    allocator.record_stream(handle, 1)
    allocator.free(handle)
    assert allocator.allocated == 0
    allocator.malloc(64 * MIB)
    assert allocator.reserved == reserved


def test_waits_for_other_streams_before_it_fails():
    allocator = make(limit=100 * MIB)
    handle = allocator.malloc(64 * MIB)
    allocator.record_stream(handle, 1)
    allocator.free(handle)
    allocator.malloc(64 * MIB)
    assert (allocator.reserved, allocator.retries) == (64 * MIB, 1)


@pytest.mark.parametrize(
    "text",
    ["", "expandable_segments:True", "max_split_size_mb:32", "roundup_power2_divisions:[4:2,>:8]",
     "garbage_collection_threshold:0.5,large_segment_size_mb:40"],
)  # fmt: skip
def test_blocks_never_overlap_and_everything_comes_back(text):
    allocator, chance, live = make(text, limit=600 * MIB), random.Random(0), {}
    for _ in range(2000):
        if live and chance.random() < 0.48:
            allocator.free(handle := chance.choice(list(live)))
            del live[handle]
            continue
        size = int(2 ** chance.uniform(0, 27))
        try:
            handle = allocator.malloc(size, chance.randrange(2))
        except OutOfMemory:
            continue
        assert all(handle + size <= other or other + live[other] <= handle for other in live)
        live[handle] = size
        assert sum(live.values()) <= allocator.allocated <= allocator.reserved
    for handle in live:
        allocator.free(handle)
    allocator.empty_cache()
    assert (allocator.allocated, allocator.reserved) == (0, 0)


def test_reads_a_list_of_divisions():
    settings = Settings.parse("roundup_power2_divisions:[256:1, 512:2, >:8], max_split_size_mb:64")
    assert settings.roundup_power2_divisions == (1,) * 9 + (2,) + (8,) * 6
    assert settings.max_split_size == 64 * MIB


@pytest.mark.parametrize(
    "text",
    [
        "expandable_segments:true",
        "max_split_size_mb=128",
        "max_split_size_mb:4",
        "expandable_segment:True",
        "garbage_collection_threshold:1",
        "garbage_collection_threshold:0",
        "backend:async",
    ],
)
def test_refuses_what_pytorch_refuses(text):
    with pytest.raises(InputError, match=text):
        Settings.parse(text)


def test_the_first_variable_wins():
    assert (
        settings_text({"PYTORCH_ALLOC_CONF": "b", "PYTORCH_CUDA_ALLOC_CONF": "a"}, "2.10.0") == "a"
    )


@pytest.mark.parametrize(("version", "read"), [("2.9.1+cu128", ""), ("2.10.0a0+git", "b")])
def test_the_new_variable_is_read_only_by_a_torch_that_knows_it(version, read):
    assert settings_text({"PYTORCH_ALLOC_CONF": "b"}, version) == read


def test_options_that_change_nothing_on_the_gpu_are_accepted_and_skipped():
    assert Settings.parse("pinned_use_cuda_host_register:True") == Settings()
    assert not Settings.parse(
        "backend:cudaMallocAsync,expandable_segments:True"
    ).expandable_segments


@pytest.mark.parametrize("seed", range(5))
def test_a_request_gets_the_smallest_free_segment_that_holds_it_and_then_the_lowest(seed):
    draw, allocator = random.Random(seed), make(capacity=2**50)
    sizes = [2 * MIB * draw.choice([6, 6, 6, 7, 40, 41, 42, 700, 701, 2**20]) for _ in range(60)]
    free = sorted((size, allocator.malloc(size)) for size in sizes)
    for _, address in draw.sample(free, len(free)):
        allocator.free(address)

    for size in draw.sample(sizes, len(sizes)):
        expected = next(segment for segment in free if segment[0] >= size)
        free.remove(expected)
        assert allocator.malloc(size) == expected[1]
