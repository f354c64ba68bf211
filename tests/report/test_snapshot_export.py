"""Exporting a capture as a memory snapshot that PyTorch's own tools can read."""

import pickle

import pytest
from report import recorded


@pytest.fixture(scope="module")
def exported(oomcast, tmp_path_factory):
    folder = tmp_path_factory.mktemp("export")
    oomcast("report", recorded.write(folder / "job.jsonl"), "--snapshot", folder / "job.pickle")
    return folder / "job.pickle"


def test_the_trace_peaks_where_the_forecast_does_and_ends_in_its_segments(exported):
    snapshot = pickle.loads(exported.read_bytes())
    (trace,), alive, peak = snapshot["device_traces"], {}, 0
    for event in trace:
        if event["action"] == "alloc":
            alive[event["addr"]] = event["size"]
        elif event["action"] == "free_completed":
            assert alive.pop(event["addr"]) == event["size"]
        peak = max(peak, sum(alive.values()))

    assert peak == recorded.WEIGHTS + 3 * recorded.MIB * recorded.LONG
    assert alive == {segment["address"]: segment["total_size"] for segment in snapshot["segments"]}
    assert [event["action"] for event in trace].count("oom") == 1


def test_pytorchs_own_tools_read_it(exported):
    from torch.cuda import _memory_viz

    snapshot = pickle.loads(exported.read_bytes())

    assert "total_allocated: 14.0GiB" in _memory_viz.segsum(snapshot)
    assert "OutOfMemoryError" in _memory_viz.trace(snapshot)
