"""Does each reference job that fails get a fix, and does each fix fit once it is written in?

    python benchmarks/fixes.py [--first] [REGEX]

A fix is found by changing the job from outside. Here it is written into a copy of the case, or of
the script, which is then forecast afresh with nothing changed from outside. Exits 0 if all hold.
`--first` stops each search at its first fix.
"""

import argparse
import json
import re
import sys
import tempfile
import time
from pathlib import Path

from oomcast.common.capture.advice import Fix
from oomcast.common.catalog.frameworks import own_keys
from oomcast.common.messages.text import format_size
from oomcast.frontend.plan.answer import Listener, Question, plan

REFERENCE = Path(__file__).resolve().parents[1] / "accuracy" / "reference"
FOUR_BITS = {
    "load_in_4bit": True,
    "bnb_4bit_quant_type": "nf4",
    "bnb_4bit_use_double_quant": True,
    "bnb_4bit_compute_dtype": "bfloat16",
}


class Clock(Listener):
    def __init__(self):
        self.times = []

    def verdict(self, result):
        self.times.append(time.monotonic())

    def found(self, record):
        if isinstance(record, Fix):
            self.times.append(time.monotonic())


def written_in(case, script, changes):
    case = json.loads(json.dumps(case))
    for name, value in changes.items():
        if name in ("attention", "dtype", "allocator", "guard"):
            case[name] = value
        elif name == "quantization":
            case[name] = FOUR_BITS
        elif name == "lora":
            case["peft"] = {"peft_type": "LORA", "r": value, "target_modules": "all-linear"}
        elif name == "max_length":
            case["lengths"] = [min(length, value) for length in case["lengths"]]
        elif name == "release":
            script = script.replace(".detach())", ".detach().cpu())")
        else:
            case["training"] |= own_keys("trainer", name, value) or {name: value}
    return case, script


def forecast(case, script, listener=None, **search):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "case.json").write_text(json.dumps(case))
        Path(folder, "job.py").write_text(script)
        allocator = {"PYTORCH_CUDA_ALLOC_CONF": case["allocator"]} if "allocator" in case else {}
        question = Question(
            [sys.executable, "job.py", "case.json", str(REFERENCE / "models")],
            gpu="h100",
            memory_limit=case.get("limit_bytes"),
            guard=case.get("guard", False),
            fixes=listener is not None,
            env=case.get("env", {}) | allocator,
            cwd=folder,
            **search,
        )
        return plan(question, listener)


def check(name, case, search):
    script, clock = (REFERENCE / "job.py").read_text(), Clock()
    result = forecast(case, script, clock, **search)
    wait = f"{clock.times[1] - clock.times[0]:.0f} s" if result.fixes else "never"
    print(f"{name}: {result.verdict}, {result.cause}; first fix {wait} after the verdict")
    held = bool(result.fixes)
    for fix in result.fixes:
        afresh = forecast(*written_in(case, script, fix.changes))
        sizes = f"{format_size(fix.needs)} as shown, {format_size(afresh.needs)} afresh"
        print(f"  {afresh.verdict:7} {fix.title}: {sizes}", flush=True)
        held &= bool(afresh.fits)
    return held


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("only", nargs="?", default="")
    parser.add_argument("--first", action="store_true")
    options, held = parser.parse_args(), []
    for path in sorted((REFERENCE / "cases").glob("*.json")):
        case, measured = json.loads(path.read_text()), REFERENCE / "measured" / path.name
        wanted = case["group"] in ("failure", "run") and re.search(options.only, path.stem)
        if wanted and measured.exists() and json.loads(measured.read_text())["oom"]:
            held.append(check(path.stem, case, {"max_fixes": 1} if options.first else {}))
    print(f"{sum(held)} of {len(held)} failing jobs got a fix, and only fixes that fit")
    sys.exit(0 if held and all(held) else 1)


if __name__ == "__main__":
    main()
