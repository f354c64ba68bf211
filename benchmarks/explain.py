"""How long `oomcast explain` takes, and how much memory: python benchmarks/explain.py [MEGABYTES]

The marks: a short log in 0.3 s; 1 GB in 15 s and 200 MiB; time linear in the input.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

FAILURE = """Traceback (most recent call last):
  File "/env/site-packages/transformers/trainer.py", line 3745, in training_step
  File "/env/site-packages/transformers/loss/loss_utils.py", line 55, in ForCausalLMLoss
torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 4.64 GiB. GPU 0 has a total capacity \
of 23.50 GiB of which 2.60 GiB is free. Of the allocated memory 20.00 GiB is allocated by PyTorch, \
and 400.00 MiB is reserved by PyTorch but unallocated.
"""
STEP = " 12%|█▏   | {0}/900000 [02:11<30:00, 2.10s/it] {{'loss': 1.25, 'learning_rate': 2e-05}}"
FILLINGS = {
    "training log": (STEP + "\n", "utf-8"),
    "one enormous line": (STEP + " ", "utf-8"),
    "one line of digits": ("{0}", "utf-8"),
    "a failure on every line": (FAILURE.splitlines()[-1].replace("4.64", "{0}") + "\n", "utf-8"),
    "training log in UTF-16": (STEP + "\r\n", "utf-16-le"),
}


def measure(path: Path) -> tuple[float, float, float]:
    """Seconds by the clock and of CPU, and the peak in MiB."""
    start = time.perf_counter()
    command = [sys.executable, "-m", "oomcast", "explain", path]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, status
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def fill(path: Path, pattern: str, encoding: str, megabytes: int) -> None:
    block = "".join(pattern.format(step) for step in range(1, 10_000)).encode(encoding)
    with path.open("wb") as file:
        while file.tell() < megabytes * 10**6:
            file.write(block)
        file.write(("\n" + FAILURE).encode(encoding))


def main(largest: int) -> None:
    row = "{:26} {:>8} {:6.2f} s {:6.2f} s CPU {:5.0f} MiB".format
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "train.log")
        path.write_text(FAILURE)
        runs = [measure(path) for _ in range(9)]
        print(row("short log (median of 9)", "", *map(statistics.median, zip(*runs, strict=True))))
        for name, (pattern, encoding) in FILLINGS.items():
            for megabytes in (largest // 100, largest // 10, largest):
                fill(path, pattern, encoding, megabytes)
                print(row(name, f"{megabytes} MB", *measure(path)), flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 1000)
