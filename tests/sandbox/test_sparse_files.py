"""A dry run saves large checkpoints without using disk or RAM, and can load them back."""

import json
import sys

from oomcast.common.capture.job import Ended
from oomcast.common.capture.request import Request
from oomcast.common.catalog.gpus import find_gpu
from oomcast.frontend.launch import launch

JOB = """
import gzip, json, os, resource, safetensors.torch, torch

state = {"weight": torch.empty(2**31, device="cuda").normal_(), "steps": torch.arange(3).cuda()}
before = resource.getrusage(resource.RUSAGE_SELF)
torch.save(state, "old.bin")
torch.save(state, "legacy.bin", _use_new_zipfile_serialization=False)
with open("handle.bin", "wb") as file, gzip.open("packed.gz", "wb") as packed:
    torch.save({name: value.cpu() for name, value in state.items()}, file)
    torch.save(state, packed)
safetensors.torch.save_file(state, "old.safetensors", {"format": "pt"})
faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before.ru_minflt

loaded = [torch.load(name) for name in ("old.bin", "legacy.bin", "handle.bin")]
loaded.append(safetensors.torch.load_file("old.safetensors"))
print(json.dumps({
    "faults": faults,
    "disk": sum(512 * os.stat(name).st_blocks for name in os.listdir()),
    "sizes": [os.path.getsize(name) >> 30 for name in ("old.bin", "old.safetensors")],
    "loaded": [[len(state["weight"]), state["steps"].tolist()] for state in loaded],
}))
"""


def test_saving_8_gib_takes_no_disk_and_no_memory_and_loads_back(tmp_path):
    for name in ("old.bin", "old.safetensors"):
        (tmp_path / name).write_text("precious")

    capture = launch([sys.executable, "-c", JOB], Request(gpu_spec=find_gpu("4090")), cwd=tmp_path)

    assert capture.last(Ended).exit_code == 0, capture.last(Ended).output_tail
    seen = json.loads(capture.last(Ended).output_tail.splitlines()[-1])
    assert seen["faults"] < 2000  # reading 8 GiB once takes 4,096, even with huge pages
    assert seen["disk"] < 2**20
    assert seen["sizes"] == [8, 8]
    assert seen["loaded"] == [[2**31, [0, 1, 2]]] * 4
    assert [path.read_text() for path in tmp_path.iterdir()] == ["precious"] * 2
