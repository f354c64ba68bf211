"""How long a forecast takes, and how much RAM.

Usage: python benchmarks/forecast_speed.py
"""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import time

LORA = ["--lora", "16", "--batch", "2", "--length", "2048", "--checkpointing", "--no-fixes"]
STEPS = 6


def forecast(model: str, gpu_spec: str) -> tuple[float, float]:
    """Seconds, and the GiB of the largest process."""
    command = [sys.executable, "-m", "oomcast", "plan", "--gpu", gpu_spec, "--model", model, *LORA]
    start = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert os.waitstatus_to_exitcode(status) in (0, 1)
    return time.perf_counter() - start, usage.ru_maxrss / 2**20


def step_seconds() -> float:
    """Forward, backward and update, with adapters on every linear layer."""
    import torch

    from oomcast.agent import virtual_gpu
    from oomcast.common.capture.request import Request
    from oomcast.common.catalog.gpus import find_gpu
    from oomcast.common.catalog.models import find_model

    virtual_gpu.install(Request(gpu_spec=find_gpu("h100")))
    import peft
    import transformers

    from oomcast.agent.forecast.record import owners
    from oomcast.agent.virtual_gpu.machine import machine

    owners.models.install(machine.journal)
    config = transformers.AutoConfig.for_model(**find_model("Llama-2-7B").config())
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    adapters = peft.LoraConfig(r=16, lora_dropout=0.05, target_modules="all-linear")
    model = peft.get_peft_model(model, adapters).cuda().train()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], fused=True)
    seconds = []
    for step in range(STEPS):
        ids = torch.randint(10, 1000, (2, 1024 + 8 * step)).cuda()  # a new shape each time
        start = time.perf_counter()
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - start)
        machine.journal.drain()
    return statistics.median(seconds[1:])


def main() -> int:
    forecast("SmolLM2-135M", "4090")  # so that the disk's cache is warm
    figures = [
        ("8B LoRA forecast, seconds", forecast("Llama-3.1-8B", "4090")[0], 15),
        ("70B LoRA forecast, GiB of RAM", forecast("Llama-3.1-70B", "h200")[1], 1.5),
        ("7B LoRA step, seconds", step_seconds(), 1.2),
    ]
    for name, figure, mark in figures:
        print(f"{name:32}{figure:6.2f}  (mark {mark})")
    return int(any(figure > mark for _, figure, mark in figures))


if __name__ == "__main__":
    sys.exit(main())
