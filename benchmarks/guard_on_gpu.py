"""The guard's gradients on a real GPU, against those of the same job with ample memory.

    python benchmarks/guard_on_gpu.py [limits] [injected]

`limits` caps the allocator, so that the out-of-memory errors are PyTorch's own. `injected` raises
one at 200 seeded points of forward and backward passes, with dropout on.
"""

import gc
import os
import sys
import traceback
from pathlib import Path

import torch

from oomcast.agent import guard
from oomcast.common.capture.file import Writer
from oomcast.common.capture.request import Request

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

# The kind of job, its rows, their greatest length, its layers, its vocabulary and its attention.
JOBS = [
    ("text", 4, 1024, 2, 60_000, "sdpa"),
    ("text", 16, 1024, 8, 300, "sdpa"),
    ("vision", 16, 1024, 8, 300, "sdpa"),
    ("contrastive", 16, 1024, 8, 300, "sdpa"),
    ("preference", 8, 1024, 8, 300, "sdpa"),
    ("text", 1, 6000, 4, 300, "eager"),
    ("text", 1, 6000, 16, 300, "sdpa"),
]
SHARES = (0.5, 0.2)  # of the memory that a step takes unguarded


def limit_to(size):
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.set_per_process_memory_fraction(min(1.0, size / torch.cuda.mem_get_info()[1]))


def train(job, guarded):
    from guard import jobs

    kind, rows, length, layers, vocabulary, attention = job
    sizes = {"intermediate_size": 4096, "num_key_value_heads": 4, "vocab_size": vocabulary}
    model = jobs.build(kind, True, attention, num_hidden_layers=layers, **sizes)
    data = jobs.samples(kind, 6 * rows, length, length // 2)
    settings = {"per_device_train_batch_size": rows, "max_steps": 3, "rows": data}
    outcome = jobs.train(kind, model, guard=guarded, **settings)
    resident = torch.cuda.memory_allocated()
    outcome.trainer.model.cpu()
    return outcome, resident


def limits():
    from guard import jobs

    for job in JOBS:
        limit_to(float("inf"))
        plain, resident = train(job, guarded=False)
        peak = torch.cuda.max_memory_allocated()
        for share in SHARES:
            limit = resident + share * (peak - resident)
            limit_to(limit)
            try:
                guarded = train(job, guarded=True)[0]
                worst = jobs.difference(guarded, plain)
                result = f"error {worst:.1e}  {' '.join(sorted(guarded.kinds))}"
            except torch.cuda.OutOfMemoryError as stopped:
                result = f"stopped: {str(stopped).splitlines()[0]}"
            except Exception as error:  # The later jobs are still worth measuring.
                traceback.print_exc()
                result = f"FAILED: {type(error).__name__}"
            print(f"{job}: {limit / 2**20:.0f} of {peak / 2**20:.0f} MiB, {result}", flush=True)
    limit_to(float("inf"))


def injected():
    from guard import faults

    trials = list(faults.trials(200))
    recovered = sum(trial["redos"] == 1 for trial in trials)
    worst = max(trial["error"] for trial in trials)
    print(f"{recovered} of {len(trials)} recovered, with a worst error of {worst:.1e}")


if __name__ == "__main__":
    guard.install(Request(mode="run"), Writer(os.devnull))
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    for name in sys.argv[1:] or ("limits", "injected"):
        globals()[name]()
