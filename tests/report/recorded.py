"""Captures made by arithmetic: two GPUs, uneven batches, and one step that is too long."""

import random

from oomcast.common.capture.advice import Fix
from oomcast.common.capture.file import Writer
from oomcast.common.capture.job import Ended, Setup, Started
from oomcast.common.capture.memory import (
    Batch,
    Coverage,
    Failure,
    Moment,
    Step,
    TensorInfo,
    Timeline,
    Usage,
)
from oomcast.common.catalog.gpus import find_gpu
from oomcast.common.messages.text import text

GIB, MIB = 2**30, 2**20
LIMIT, WEIGHTS, LONG = 23 * GIB, 14 * GIB, 4000


def write(path, steps=200, failing=140, word="train.py", mode="plan"):
    """`word` goes wherever the person's own text can."""
    chance, writer = random.Random(0), Writer(path)
    writer.write(
        Started(mode, ["python", word], "", find_gpu("4090"), 2),
        Setup({"torch": word}, dtype="bfloat16", optimizer=word, batch_size=2, devices=2),
    )
    for number in range(1, steps + 1):
        length = LONG if number == failing else min(int(chance.lognormvariate(6.4, 0.5)), 2600)
        batch = Batch({word: [2, length]}, [7 * number, 7 * number + 1], length)
        peak = WEIGHTS + 3 * MIB * length
        writer.write(Step(number, peak, peak + GIB, WEIGHTS, peak, batch, fails=number == failing))
    parts = {"weights": WEIGHTS, "activations": 2 * MIB * LONG, "logits": MIB * LONG}
    needs, batch = sum(parts.values()), Batch({word: [2, LONG]}, [7 * failing], LONG)
    tensor = TensorInfo(MIB * LONG, "logits", [2, LONG, 131072], "float32", word, word)
    moment = Moment(failing, "forward", needs, needs, parts, [tensor], batch)
    ramp = [*range(0, 101, 5), *range(95, -1, -5)]
    series = {
        "weights": [WEIGHTS] * len(ramp),
        "activations": [parts["activations"] * at // 100 for at in ramp],
        "logits": [parts["logits"] * (at >= 95) for at in ramp],
    }
    typical = {"typical_allocated": 16 * GIB, "typical_length": 600}
    small = Moment(1, "forward", WEIGHTS, WEIGHTS, {"weights": WEIGHTS})
    writer.write(
        Failure(0, failing - 1, tensor.size, moment, tensor, needs),
        Timeline(0, failing, series, ["forward"] * 21 + ["backward"] * 20),
        Usage(0, LIMIT, LIMIT, LIMIT, needs, needs, moment, **typical),
        Usage(1, LIMIT, *[WEIGHTS] * 4, small),
        Coverage(steps, steps, 3, phases=["training"], finished=True),
        Ended(int(mode == "run")),
        Fix(text("fixes.fused_loss"), {}, [f"--liger {word}"], 22 * GIB, 1.0, True),
    )
    writer.close()
    return path
