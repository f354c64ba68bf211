"""Every reference case that has a memory limit and fails under it, with the guard.

python benchmarks/guard_reference.py [CASE ...]          forecasts, with `plan --guard`
python benchmarks/guard_reference.py --real [CASE ...]   really runs them, on this machine's GPU
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from oomcast.common.capture.file import Capture
from oomcast.common.capture.guard import GuardEvent

REFERENCE = Path(__file__).resolve().parents[1] / "accuracy" / "reference"


def failing():
    """Those that were measured to fail, and those with a limit that were not measured."""
    for path in sorted((REFERENCE / "cases").glob("*.json")):
        measured = REFERENCE / "measured" / path.name
        fails = not measured.exists() or json.loads(measured.read_text()).get("oom")
        if fails and "limit_bytes" in json.loads(path.read_text()):
            yield path.stem


def run(name, real, folder):
    path, capture = REFERENCE / "cases" / f"{name}.json", folder / f"{name}.jsonl"
    case = json.loads(path.read_text())
    env = {**os.environ, **case.get("env", {})}
    if "allocator" in case:
        env["PYTORCH_CUDA_ALLOC_CONF"] = case["allocator"]
    if real:  # measure.py makes the weights up, and sets the limit and the ranks
        words = ["run"]
        job = ["python", REFERENCE / "measure.py", path, folder]
    else:
        words = ["plan", "--guard", "--gpu", "h100", "--no-fixes"]
        launcher = ["torchrun", "--nproc_per_node", case["gpus"]] if "gpus" in case else ["python"]
        job = [*launcher, REFERENCE / "job.py", path]
    answer = folder / "answer.json"
    words += ["--memory-limit", case["limit_bytes"], "--capture", capture, "--json", answer]
    command = [sys.executable, "-m", "oomcast", *map(str, [*words, "--", *job])]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    found = json.loads(answer.read_text())
    kinds = sorted({event.kind for event in Capture.load(capture).all(GuardEvent)})
    peak = max((gpu["peak_allocated"] for gpu in found["gpus"]), default=0)
    outcome = found.get("verdict") or f"{found['steps']} of {case['training']['max_steps']} steps"
    line = f"{outcome:8} {found['cause'] or '-':12} {peak / 2**30:5.1f} of "
    line += f"{case['limit_bytes'] / 2**30:4.1f} GiB  {' '.join(kinds)}"
    # measure.py catches an out-of-memory error, so a real run that failed may exit with 0.
    unfinished = real and found["steps"] < case["training"]["max_steps"]
    return line, done.stdout + done.stderr if done.returncode or unfinished else ""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*")
    parser.add_argument("--real", action="store_true")
    parser.add_argument("--why", action="store_true", help="print the report of each that fails")
    options = parser.parse_args()
    for name in options.cases or failing():
        with tempfile.TemporaryDirectory() as folder:
            began = time.monotonic()
            line, report = run(name, options.real, Path(folder))
        print(f"{name:32} {line}  ({time.monotonic() - began:.0f} s)", flush=True)
        if options.why:
            print(report, end="", flush=True)


if __name__ == "__main__":
    main()
