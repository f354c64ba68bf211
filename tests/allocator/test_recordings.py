"""The allocator model makes the same decisions as recordings of PyTorch's real allocator."""

import csv
import gzip
import json

import pytest

from oomcast.common.allocator import Allocator, Settings


class RecordedAddresses:
    def __init__(self, rows):
        self.segments = [
            (size, address) for action, size, address in rows if action == "segment_alloc"
        ]
        self.segments.reverse()
        self.released = []

    def take(self, size):
        recorded_size, address = self.segments.pop()
        assert size == recorded_size
        return address

    def give_back(self, address, size):
        self.released.append((size, address))


@pytest.mark.parametrize("name", ["collect", "expandable", "limit", "max-split", "roundup"])
def test_makes_the_recorded_decisions(shared, name):
    folder, name = shared / "reference", f"allocator-{name}"
    case = json.loads((folder / "cases" / f"{name}.json").read_text())
    measured = json.loads((folder / "measured" / f"{name}.json").read_text())
    with gzip.open(folder / "traces" / f"{name}.allocator.tsv.gz", "rt") as file:
        table = csv.DictReader(file, delimiter="\t")
        rows = [(row["action"], int(row["size"]), int(row["addr"])) for row in table]
    settings, addresses = Settings.parse(case.get("allocator", "")), RecordedAddresses(rows)
    allocator = Allocator(settings, 140 * 2**30, case["limit_bytes"], addresses)

    handles, reserved = {}, 0
    for action, size, address in rows:
        if action == "alloc":
            handles[address] = allocator.malloc(size)
            assert allocator.reserved == reserved
            assert settings.expandable_segments or handles[address] == address
        elif action == "free_completed":
            allocator.free(handles.pop(address))
        elif action.startswith("segment"):
            reserved += size if action in ("segment_alloc", "segment_map") else -size

    assert addresses.released == [row[1:] for row in rows if row[0] == "segment_free"]
    assert allocator.peak_allocated == measured["peak_allocated"]
    assert allocator.peak_reserved == measured["peak_reserved"]
    assert allocator.retries == measured["allocator_retries"]
