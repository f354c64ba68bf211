"""`explain` on memory snapshots: the causes that they show, and the pickles that it refuses."""

import contextlib
import os
import pickle
import random

import pytest
from explain.made import MIB, answer

from oomcast.common.errors import InputError

FORWARD = [{"filename": "model.py", "line": 12, "name": "forward"}]
KEPT = [{"filename": "model.py", "line": 30, "name": "forward"}]
LOADING = [{"filename": "train.py", "line": 3, "name": "_move_model_to_device"}]


def snapshot(activations, kept=0, fails=True, hole=0):
    """A step for each size in `activations`, in MiB, of which the last may fail."""
    live, trace = {0: (100 * MIB, LOADING)}, []

    def allocate(size, frames):
        address = (len(trace) + 1) << 32
        live[address] = (size * MIB, frames)
        trace.append({"action": "alloc", "addr": address, "size": size * MIB, "frames": frames})
        return address

    for size in activations[: -1 if fails else None]:
        transient = [allocate(size, FORWARD)]
        if kept:
            allocate(kept, KEPT)
        for address in [*transient, allocate(1, [])]:
            trace.append(
                {"action": "free_completed", "addr": address, "size": live.pop(address)[0]}
            )
    if fails:
        allocate(1, FORWARD)
        size = activations[-1] * MIB
        trace.append({"action": "oom", "size": size, "device_free": MIB, "frames": FORWARD})
    blocks = [(at, size, "active_allocated", frames) for at, (size, frames) in live.items()]
    blocks += [(n << 50, hole * MIB, "inactive", []) for n in range(1, 6) if hole]
    segments = [
        {
            "address": at,
            "total_size": size,
            "blocks": [{"size": size, "state": state, "frames": frames}],
        }
        for at, size, state, frames in blocks
    ]
    return pickle.dumps({"segments": segments, "device_traces": [trace]})


def test_a_line_whose_tensors_outlive_each_step_is_a_leak():
    found = answer(snapshot([50] * 8, kept=20))

    assert found["causes"][0]["id"] == "leak"
    assert found["holdings"][0] == {
        "site": "model.py:30 in forward", "kind": "activations", "size": 140 * MIB, "tensors": 7
    }  # fmt: skip


def test_one_large_step_is_a_long_batch():
    found = answer(snapshot([50, 48, 52, 50, 400], hole=20))

    assert found["causes"][0]["id"] == "long-batch"
    assert any("There is no leak" in note for note in found["notes"])


def test_an_ordinary_step_among_holes_is_fragmentation():
    assert answer(snapshot([50] * 5, hole=20))["causes"][0]["id"] == "fragmentation"


def test_a_healthy_snapshot_has_no_cause():
    found = answer(snapshot([50] * 5, fails=False))

    assert (found["causes"], found["facts"]["allocated_bytes"]) == ([], 100 * MIB)


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_a_pickle_that_names_a_function_is_refused_unrun(tmp_path, protocol):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(InputError, match="mkdir"):
        answer(pickle.dumps({"segments": [MakesFolder()]}, protocol))
    assert not (tmp_path / "ran").exists()


def test_even_a_harmless_class_is_refused():
    with pytest.raises(InputError, match=r"builtins\.dict"):
        answer(pickle.dumps({"segments": [], "kind": dict}))


@pytest.mark.parametrize(
    "data",
    [
        snapshot([50] * 3)[:-40],
        pickle.dumps([1, 2]),
        b"\x80\x04]r\xff\xff\xff\x3f.",  # a memo of a billion entries
        pickle.dumps([{"total_size": 1, "blocks": [{}] * 9000}] * 9000),
    ],
    ids=["cut", "foreign", "memo", "repeats"],
)
def test_a_broken_snapshot_gets_a_message(data):
    with pytest.raises(InputError, match="not a PyTorch memory snapshot"):
        answer(data)


def test_damage_never_gives_a_traceback():
    chance, answered = random.Random(0), 0
    for _ in range(600):
        data = bytearray(snapshot([50, 50, 50, 50, 90], kept=5))
        data[chance.randrange(2, len(data))] = chance.randrange(256)
        with contextlib.suppress(InputError):
            answered += "causes" in answer(bytes(data))

    assert answered > 100
