"""`explain` reads the figures from each wording of a failure, and gives None for missing ones."""

import pytest
from explain.made import GIB, MIB, answer, oom

NAMES = ("backend", "device", "requested_bytes", "capacity_bytes", "allocated_bytes", "free_bytes")
OLD = "CUDA out of memory. Tried to allocate 2.00 GiB (GPU 1; 16.00 GiB total capacity; "
NOTHING = (None,) * 5
FORMATS = {
    "1.0": (
        OLD + "13.00 GiB already allocated; 512.00 MiB free; 1.50 GiB cached)",
        ("cuda", 1, 2 * GIB, 16 * GIB, 13 * GIB, 512 * MIB),
    ),
    "1.4 with a cap": (
        OLD + "7.00 GiB already allocated; 0 bytes free; 8.00 GiB allowed; 7.50 GiB reserved in "
        "total by PyTorch)",
        ("cuda", 1, 2 * GIB, 16 * GIB, 7 * GIB, 0),
    ),
    "2.1": (
        oom(free=1).replace("capacity", "capacty"),
        ("cuda", 0, 2 * GIB, 23.5 * GIB, 21.5 * GIB, GIB),
    ),
    "2.3": (
        "CUDA out of memory. Tried to allocate 96.00 MiB. GPU \x01",
        ("cuda", None, 96 * MIB, None, None, None),
    ),
    "private pools": (
        oom(free=1).replace(
            "PyTorch, and",
            "PyTorch, with 3.00 GiB allocated in private pools (e.g., CUDA Graphs), and",
        ),
        ("cuda", 0, 2 * GIB, 23.5 * GIB, 21.5 * GIB, GIB),
    ),
    "container": (
        oom(free=1, gpu=3, others="Process 77 has 0 bytes memory in use. "),
        ("cuda", 3, 2 * GIB, 23.5 * GIB, 21.5 * GIB, GIB),
    ),
    "async": (
        "torch.cuda.OutOfMemoryError: Allocation on device 2 would exceed allowed memory. (out of "
        "memory)\nCurrently allocated     : 6.50 GiB\nRequested               : 2.00 GiB\n"
        "Device limit            : 8.00 GiB\nFree (according to CUDA): 0 bytes\n"
        "PyTorch limit (set by user-supplied memory fraction)\n     : 17179869184.00 GiB",
        ("cuda", 2, 2 * GIB, 8 * GIB, 6.5 * GIB, 0),
    ),
    "async, bare": ("torch.OutOfMemoryError: Allocation on device ", ("cuda", *NOTHING)),
    "hip": (
        oom(free=1).replace("CUDA", "HIP"),
        ("hip", 0, 2 * GIB, 23.5 * GIB, 21.5 * GIB, GIB),
    ),
    "npu": (
        "NPU out of memory. Tried to allocate 2.00 GiB (NPU 4; 60.00 GiB total capacity; 57.00 GiB "
        "already allocated; 57.00 GiB current active; 1.00 GiB free; 58.00 GiB reserved in total",
        ("npu", 4, 2 * GIB, 60 * GIB, 57 * GIB, GIB),
    ),
    "xpu": (
        "XPU out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of 16.00 GiB. "
        "Of the allocated memory 15.00 GiB is allocated by PyTorch, and 1.00 MiB is reserved by",
        ("xpu", 0, 2 * GIB, 16 * GIB, 15 * GIB, None),
    ),
    "mps": (
        "MPS backend out of memory (MPS allocated: 8.00 GB, other allocations: 1.00 GB, max "
        "allowed: 9.50 GB). Tried to allocate 256 bytes on shared pool.",
        ("mps", None, 256, 9.5 * GIB, 8 * GIB, None),
    ),
    "cpu": (
        "DefaultCPUAllocator: not enough memory: you tried to allocate 123456789 bytes.",
        ("cpu", None, 123456789, None, None, None),
    ),
    "cpu, old": (
        "RuntimeError: $ Torch: not enough memory: you tried to allocate 3GB. Buy new RAM!",
        ("cpu", None, 3 * GIB, None, None, None),
    ),
    "driver": ("torch.AcceleratorError: CUDA error: out of memory", ("cuda", *NOTHING)),
    "cublas": ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling", ("cuda", *NOTHING)),
    "nccl": ("include/alloc.h:102 NCCL WARN Cuda failure 'out of memory'", ("cuda", *NOTHING)),
    "triton": ("RuntimeError: Triton Error [CUDA]: out of memory", ("cuda", *NOTHING)),
    "absurd": ("CUDA out of memory. Tried to allocate more than 1EB memory.", ("cuda", *NOTHING)),
    "kill": ("failed (exitcode: -9) local_rank: 0 (pid: 41)", (None, *NOTHING)),
    "shell": ("run.sh: line 4:  5121 Killed                  python train.py", (None, *NOTHING)),
    "assert": ("RuntimeError: CUDA error: device-side assert triggered", (None, *NOTHING)),
}


def facts(log):
    return tuple(answer(log)["facts"][name] for name in NAMES)


@pytest.mark.parametrize(("log", "expected"), FORMATS.values(), ids=FORMATS)
def test_facts(log, expected):
    assert facts(log) == expected


@pytest.mark.parametrize("width", [7, 31, 79, 80, 120])
def test_a_wrap_may_fall_inside_a_word_or_a_number(width):
    line = oom()
    wrapped = "\n".join(line[start : start + width] for start in range(0, len(line), width))

    assert facts(wrapped) == facts(line)


def test_the_device_never_comes_from_a_rank_prefix():
    assert facts("[rank5]: CUDA out of memory. Tried to allocate 96.00 MiB. GPU ")[1] is None


def test_the_same_failure_on_eight_ranks_is_one():
    log = "".join(f"[rank{n}]: {oom(allocated=21.5 + n / 100, gpu=n)}" for n in range(8))

    assert [failure["occurrences"] for failure in answer(log)["failures"]] == [8]


def test_two_messages_on_one_line_are_read_apart():
    log = oom("1.50 GiB").strip()[:-60] + OLD + "13.00 GiB already allocated; 0 bytes free; "

    found = [failure["facts"]["requested_bytes"] for failure in answer(log)["failures"]]

    assert found == [1.5 * GIB, 2 * GIB]


def test_a_message_cut_inside_a_number_omits_that_figure():
    assert facts(OLD + "13.0") == ("cuda", 1, 2 * GIB, 16 * GIB, None, None)


def test_ranks_killed_after_a_failure_are_not_a_second_one():
    log = oom() + "Watchdog caught collective operation timeout\nexitcode: -9\n"

    assert len(answer(log)["failures"]) == 1
