"""What the guard costs with ample memory, and what it gains on uneven data under a limit.

On a GPU, with a model of 0.5B weights:
    python benchmarks/guard_speed.py [own_time] [ample] [uneven]
Without one, the same runs are tiny, the limit is the virtual GPU's, and times are the CPU's.
"""

import contextlib
import gc
import itertools
import os
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch

from oomcast.agent import guard, virtual_gpu
from oomcast.agent.guard import trainer
from oomcast.agent.guard.step import StepRunner
from oomcast.agent.monitor.watch import Monitor
from oomcast.agent.observe.steps import tracker
from oomcast.common.capture.file import Writer
from oomcast.common.capture.request import Request
from oomcast.common.catalog.gpus import find_gpu

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
REAL = torch.cuda.is_available()
LARGE = {"hidden_size": 896, "intermediate_size": 4864, "num_hidden_layers": 24}
LARGE |= {"num_attention_heads": 14, "vocab_size": 151_936}
SMALL = {"intermediate_size": 1024, "num_hidden_layers": 2, "num_key_value_heads": 4}
SIZES, LONGEST, LIMIT, STEPS = (LARGE, 3000, 11 * 2**30, 30) if REAL else (SMALL, 1500, 250e6, 5)
ROWS = 16  # in each optimizer step


def train(rows, batch, guarded):
    """Each step's seconds, after the first two. Unguarded, nothing of ours listens either."""
    import transformers
    from guard import jobs

    marks = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            torch.cuda.synchronize()
            marks.append(time.perf_counter() if REAL else time.process_time())

    gc.collect()
    torch.cuda.empty_cache()
    model = jobs.build("text", lora=True, **SIZES).to(torch.bfloat16 if REAL else torch.float32)
    settings = {"per_device_train_batch_size": batch, "gradient_accumulation_steps": ROWS // batch}
    settings |= {"max_steps": STEPS, "train_sampling_strategy": "sequential", "bf16": REAL}
    listeners = tracker().listeners[:]
    with tempfile.TemporaryDirectory() as folder, jobs.listening(watch_only=not guarded):
        job = jobs.make_trainer("text", model, folder, rows=rows, **settings)
        job.add_callback(Clock())
        tracker().listeners[:] = listeners if guarded else []
        try:
            job.train()
        finally:
            tracker().listeners[:] = listeners
    return [after - before for before, after in itertools.pairwise(marks[1:])]


def data(lengths):
    return [{"ids": torch.randint(2, 200, (length,))} for length in lengths]


@contextlib.contextmanager
def timing(owner, name, spent, sign=1):
    original = getattr(owner, name)

    def timed(*args, **kwargs):
        began = time.thread_time()
        try:
            return original(*args, **kwargs)
        finally:
            spent.append(sign * (time.thread_time() - began))

    with mock.patch.object(owner, name, timed):
        yield


def own_time():
    """What the guard and watching add to a step on the host, which does not depend on the model."""
    spent = []
    with (
        timing(StepRunner, "micro_batch", spent),
        timing(Monitor, "step_ended", spent),
        timing(trainer._Training, "_run", spent, -1),
    ):
        train(data([32] * ROWS * STEPS), 4, True)
    print(
        f"Our own work: {sum(spent) / STEPS * 1e3:.1f} ms for a step of {ROWS // 4} micro-batches"
    )


def ample():
    rows, times = data([LONGEST // 6] * ROWS * STEPS), {False: [], True: []}
    for guarded in (False, True, True, False):
        times[guarded] += train(rows, 4, guarded)
    plain, guarded = (statistics.median(times[which]) for which in (False, True))
    print(f"Ample memory: {plain * 1e3:.0f} ms a step, {guarded / plain:.3f} times that guarded")


def uneven():
    draw = random.Random(0)
    lengths = [int(draw.lognormvariate(0, 1) * LONGEST / 10) for _ in range(ROWS * STEPS)]
    rows = data([min(max(length, 16), LONGEST) for length in lengths])
    tokens, fixed = sum(len(row["ids"]) for row in rows[2 * ROWS :]), {}
    torch.cuda.set_per_process_memory_fraction(LIMIT / torch.cuda.mem_get_info()[1])
    for batch in (1, 2, 4, 8, 16):
        with contextlib.suppress(torch.cuda.OutOfMemoryError):
            fixed[batch] = tokens / sum(train(rows, batch, False))
    guarded = tokens / sum(train(rows, ROWS, True))
    print("Tokens a second, by fixed micro-batch:", {n: round(rate) for n, rate in fixed.items()})
    print(f"Guarded, at {ROWS}: {guarded:.0f}, {guarded / max(fixed.values()):.2f} times the best")


def main():
    request = Request(mode="run", gpu_spec=None if REAL else find_gpu("h100"), compute=not REAL)
    if not REAL:
        virtual_gpu.install(request, None)
    guard.install(request, Writer(os.devnull))
    import transformers

    where = torch.cuda.get_device_name() if REAL else "CPU, under the virtual GPU"
    print(f"{where}, torch {torch.__version__}, transformers {transformers.__version__}")
    for name in sys.argv[1:] or ("own_time", "ample", "uneven"):
        globals()[name]()


if __name__ == "__main__":
    main()
