"""`oomcast plan` from end to end, on jobs that start in less usual ways."""

import importlib.metadata
import json
import subprocess
import sys
from pathlib import Path

TORCH_NEEDS = "torch torchgen functorch typing_extensions sympy mpmath networkx filelock fsspec"
SPAWNING = """
import importlib.util, os, torch

def work(rank, size):
    torch.distributed.init_process_group("nccl", "tcp://node.invalid:1", rank=rank, world_size=size)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2**14, 2**14, False).to(rank))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(3):
        model(torch.ones(1, 2**14).to(rank)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.save(model.state_dict(), "model.pt")

if __name__ == "__main__":
    assert importlib.util.find_spec("typer") is None
    torch.multiprocessing.spawn(work, (torch.cuda.device_count(),), torch.cuda.device_count())
"""


def test_a_job_that_spawns_its_ranks_in_another_environment_is_forecast(tmp_path, oomcast):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    packages = next((tmp_path / "env").glob("lib/*/site-packages"))
    ours = Path(importlib.metadata.distribution("torch").locate_file(""))
    for name in (*TORCH_NEEDS.split(), "nvidia"):
        for path in ours.glob(f"{name}*"):
            if not (packages / path.name).exists():
                (packages / path.name).symlink_to(path)
    (tmp_path / "job.py").write_text(SPAWNING)
    before = sorted(tmp_path.rglob("*"))
    options = ["--gpu", "2x4090", "--no-fixes", "--json", "-"]

    done = oomcast("plan", *options, "--", "env/bin/python", "job.py", cwd=tmp_path)

    answer = json.loads(done.stdout)
    assert (done.returncode, answer["verdict"]) == (0, "fits"), done.stderr
    assert answer["gpus"][0]["peak_allocated"] >> 30 == 3  # weights, gradients and buckets
    assert sorted(tmp_path.rglob("*")) == before
