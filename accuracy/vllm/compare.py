"""Compares the stand-in for vLLM with the budgets that vLLM printed in other people's logs.

python accuracy/vllm/compare.py [REGEX]

It prints the table of docs/online-rl.md, and exits with 0 if every KV cache is within 10%.
"""

import csv
import re
import sys
from pathlib import Path

import oomcast

GIB = 2**30
MARK = 0.1
PARTS = {"weights": "weights_gib", "activations": "activations_gib", "kv_cache": "kv_cache_gib"}


def forecast(log):
    command = f"vllm serve {log['model']} {log['options']}"
    env = {"OOMCAST_VLLM": log["vllm"], "HF_HUB_OFFLINE": "1"}  # so the bundled config is used
    return oomcast.plan(command, gpu=log["gpu"], env=env, fixes=False)["engine"]


def described(log):
    ranks = re.search(r"--tensor-parallel-size (\d+)", log["options"])
    method = re.search(r"--quantization (\S+)", log["options"])
    parts = [log["model"].split("/")[1], method and method[1], ranks and f"{ranks[1]} GPUs"]
    return ", ".join(filter(None, parts))


def main(pattern=""):
    with open(Path(__file__).with_name("logs.tsv"), encoding="utf-8", newline="") as file:
        logs = list(csv.DictReader(file, delimiter="\t"))
    print("| Log | GPU | vLLM | Weights | Activations | KV cache | Error |\n" + "|---" * 7 + "|")
    errors = []
    for log in (log for log in logs if re.search(pattern, " ".join(log.values()))):
        engine = forecast(log)
        errors.append(engine["kv_cache"] / GIB / float(log["kv_cache_gib"]) - 1)
        pairs = (f"{engine[part] / GIB:.2f} ({log[key] or '?'})" for part, key in PARTS.items())
        cells = [f"[{described(log)}]({log['source']})", log["gpu"], log["vllm"], *pairs]
        print(f"| {' | '.join(cells)} | {errors[-1]:+.1%} |", flush=True)
    within = sum(abs(error) <= MARK for error in errors)
    print(f"\n{within} of {len(errors)} are within {MARK:.0%}.")
    return 0 if errors and within == len(errors) else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
