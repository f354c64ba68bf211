"""A forecast of the guard runs the passes with which a real run checks a loss."""

import sys

from oomcast.common.capture.job import Ended
from oomcast.common.capture.request import Request
from oomcast.common.catalog.gpus import find_gpu
from oomcast.frontend.launch import launch

JOB = """
import tempfile, torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

class Centred(Trainer):  # Its loss needs every row of a batch.
    def compute_loss(self, model, inputs, **options):
        passes.append(len(inputs["input_ids"]))
        scores = model(input_ids=inputs["input_ids"]).logits.mean(1)
        return (scores - scores.mean(0)).square().mean()

passes = []
config = LlamaConfig(
    vocab_size=64, hidden_size=32, intermediate_size=4096, num_hidden_layers=1,
    num_attention_heads=2, use_cache=False,
)
rows = [{"input_ids": row} for row in torch.randint(0, 64, (8, 256))]
arguments = TrainingArguments(
    tempfile.mkdtemp(), per_device_train_batch_size=8, max_steps=1, optim="sgd",
    save_strategy="no", report_to=[],
)
Centred(LlamaForCausalLM(config), arguments, train_dataset=rows).train()
print("passes:", passes, torch.cuda.memory_reserved())
"""


def test_the_passes_and_what_they_leave_reserved_are_those_of_the_real_run(capfd):
    gpu = {"gpu_spec": find_gpu("4090"), "memory_limit": 150 * 2**20, "guard": True}
    command = [sys.executable, "-c", JOB]

    forecast = launch(command, Request(every_step=True, **gpu)).last(Ended).output_tail
    launch(command, Request("run", compute=True, **gpu))

    (real,) = [line for line in capfd.readouterr().out.splitlines() if line.startswith("passes:")]
    assert " 3, " in real  # the rows of the check's sample
    assert real in forecast
