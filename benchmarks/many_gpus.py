"""Time and RAM for a forecast of a 70B full tuning on 64 GPUs. The marks are 120 s and 2 GiB.

    python benchmarks/many_gpus.py [zero3] [fsdp]

RAM is the largest sum of the resident memory of all of the forecast's processes.
"""

import contextlib
import json
import resource
import subprocess
import sys
import tempfile
import time

import psutil

QUESTION = "plan --gpu 64xH100 --model Llama-3.1-70B --length 4096 --checkpointing --no-fixes"


def resident(process):
    total = 0
    with contextlib.suppress(psutil.Error):
        for member in (process, *process.children(recursive=True)):
            total += member.memory_info().rss
    return total


def processor_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure(parallel):
    with tempfile.NamedTemporaryFile("r") as file:
        words = [*QUESTION.split(), "--parallel", parallel, "--json", file.name]
        began, used, ram = time.monotonic(), processor_seconds(), 0
        process = psutil.Popen([sys.executable, "-m", "oomcast", *words], stdout=subprocess.DEVNULL)
        while process.poll() is None:
            ram = max(ram, resident(process))
            time.sleep(0.2)
        seconds, answer = time.monotonic() - began, json.load(file)
    print(
        f"{parallel}: {seconds:.0f} s ({processor_seconds() - used:.0f} s of CPU),",
        f"{ram / 2**30:.2f} GiB of RAM; {answer['verdict']},",
        f"{answer['gpus'][0]['peak_allocated'] / 2**30:.1f} GiB allocated on a GPU,",
        f"{answer['coverage']['steps']} steps",
        flush=True,
    )
    return answer["fits"] is not None and seconds <= 120 and ram <= 2 * 2**30


if __name__ == "__main__":
    held = [measure(parallel) for parallel in sys.argv[1:] or ("zero3", "fsdp")]
    sys.exit(not all(held))
