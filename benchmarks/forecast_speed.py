"""How long a forecast takes, in CPU time, as a multiple of the time of the job's own imports.

python benchmarks/forecast_speed.py [--frameworks] [REGEX]

`--frameworks` adds the jobs that need the environments of `make test-frameworks`. The exit code is
0 if every mark holds.
"""

from __future__ import annotations

import argparse
import compileall
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent / "tests"))

from frameworks import environments, workspace  # noqa: E402

RECIPE = "--gpu 4090 --model Llama-3.1-8B --lora 16 --length 2048 --checkpointing"
UNEVEN = f"--no-fixes --time-budget 7200 -- python {shlex.quote(str(HERE))}/uneven_job.py"
TRAINER = "import peft; from transformers import LlamaForCausalLM, Trainer"
FACTORY = "import llamafactory.train.tuner"
UNSLOTH = "import unsloth; from trl import SFTTrainer"
WHOLE = "--gpu A100-80GB --no-fixes"


class Case(NamedTuple):
    """One forecast. Its mark is a multiple of its imports, and it must cover its whole run."""

    name: str
    options: str
    mark: float | None
    imports: str = TRAINER
    environment: str = ""


CASES = (
    Case("8B with LoRA", f"{RECIPE} --batch 2 --no-fixes", 1.7),
    Case("8B with LoRA, too large, and three fixes", f"{RECIPE} --batch 4", 4),
    Case("70B with LoRA", "--gpu H200 --model Llama-3.1-70B --lora 16 --no-fixes", None),
    Case("7,000 uneven steps of 7B", f"--gpu 4090 {UNEVEN} 7000 uneven", 4),
    Case("70,000 uneven steps of 7B", f"--gpu 4090 {UNEVEN} 70000 uneven", None),
    Case("LLaMA-Factory, LoRA", f"{WHOLE} llama-factory-sft.yaml", 3, FACTORY, "llama-factory"),
    Case(
        "LLaMA-Factory, vision",
        f"{WHOLE} llama-factory-vision.yaml",
        None,
        FACTORY,
        "llama-factory",
    ),
    Case("Unsloth", "--gpu T4 --no-fixes -- python unsloth_sft.py", 3, UNSLOTH, "unsloth"),
)
TEN_TIMES_THE_STEPS = 5  # may take this many times as long
MAX_RAM_GROWTH = 1.25  # over the same


class Cost(NamedTuple):
    cpu: float  # seconds, of all its processes
    ram: float  # GiB, of the largest


def cost_of(command: list[str], folder: Path, env: dict[str, str]) -> Cost:
    process = subprocess.Popen(command, cwd=folder, env=env, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert os.waitstatus_to_exitcode(status) in (0, 1), command
    return Cost(usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 2**20)


def import_seconds(case: Case, folder: Path, env: dict[str, str]) -> float:
    """Time the imports alone, with their bytecode cached."""
    if case.imports == UNSLOTH:  # It cannot be imported without a GPU, so it gets a virtual one.
        code = f"{case.imports}; import torch; x = torch.ones(8, 8).cuda(); x @ x"
        plan = ["plan", "--gpu", "T4", "--no-fixes", "--", "python", "-c", code]
        return cost_of([sys.executable, "-m", "oomcast", *plan], folder, env).cpu
    env = env | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(folder.parent / "pyc")}
    return cost_of(["python", "-c", case.imports], folder, env).cpu


def measure(case: Case, folder: Path) -> tuple[Cost, float, dict[str, Any]]:
    """Return the forecast's cost, the lesser of the import times around it, and its answer."""
    programs = Path(sys.executable).parent
    programs = environments.build(case.environment) / "bin" if case.environment else programs
    env = os.environ | {"PATH": f"{programs}{os.pathsep}{os.environ['PATH']}"}
    before, answer = import_seconds(case, folder, env), folder / "answer.json"
    plan = ["plan", "--json", str(answer), *shlex.split(case.options)]
    cost = cost_of([sys.executable, "-m", "oomcast", *plan], folder, env)
    return cost, min(before, import_seconds(case, folder, env)), json.loads(answer.read_bytes())


def report(cases: list[Case], folder: Path) -> Iterator[bool]:
    """Print a row for each case, and yield whether each mark holds."""
    print("| Job | Steps (executed) | CPU seconds | Imports | Multiple | Mark | RAM, GiB |")
    print("|---" * 7 + "|")
    long_runs = []
    for case in cases:
        cost, imports, answer = measure(case, folder)
        coverage, multiple = answer["coverage"], cost.cpu / imports
        steps = f"{coverage['steps']:,} ({coverage['executed']})"
        times = f"{cost.cpu:.0f} | {imports:.1f} | {multiple:.2f} | {case.mark or ''}"
        print(f"| {case.name} | {steps} | {times} | {cost.ram:.2f} |", flush=True)
        yield coverage["steps"] == coverage["total_steps"] and multiple <= (case.mark or multiple)
        yield "three fixes" not in case.name or len(answer["fixes"]) == 3
        long_runs += [cost] if UNEVEN in case.options else []
    if len(long_runs) == 2:
        time, ram = (longer / shorter for shorter, longer in zip(*long_runs, strict=True))
        print(f"\nTen times the steps take {time:.1f} times as long, and {ram:.2f} times the RAM.")
        yield time <= TEN_TIMES_THE_STEPS and ram <= MAX_RAM_GROWTH


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="?", default="")
    parser.add_argument("--frameworks", action="store_true")
    options = parser.parse_args()
    cases = [case for case in CASES if re.search(options.only, case.name)]
    cases = [case for case in cases if options.frameworks or not case.environment]
    compileall.compile_dir(HERE.parent / "src", quiet=1)  # as an installation would
    with tempfile.TemporaryDirectory() as scratch:
        held = list(report(cases, workspace.create(Path(scratch, "work"))))
    return 0 if held and all(held) else 1


if __name__ == "__main__":
    sys.exit(main())
