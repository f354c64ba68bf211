"""A tiny Trainer job for the frozen captures: `python job.py [long] [huge] [leak] [crash]`."""

import sys

import torch
import transformers

HABITS = set(sys.argv[1:])
VOCABULARY = 8000


class KeepingTrainer(transformers.Trainer):
    history = []  # noqa: RUF012

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
        self.history.append(outputs.logits.detach())
        return loss


def collate(lengths):
    rows = [torch.arange(2, length + 2) % VOCABULARY for length in lengths]
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    return {
        "input_ids": ids,
        "attention_mask": (ids > 0).long(),
        "labels": ids.where(ids > 0, -100),
    }


lengths = [60] * 96
if "long" in HABITS:
    lengths[49] = 900
if "huge" in HABITS:
    lengths[70] = 7900
config = transformers.LlamaConfig(
    vocab_size=VOCABULARY,
    hidden_size=32,
    intermediate_size=4096 if "huge" in HABITS else 64,
    num_hidden_layers=2,
    num_attention_heads=1,
    use_cache=False,
)
model = transformers.AutoModelForCausalLM.from_config(config).cuda()
if "crash" in HABITS:
    raise KeyError("the script's own mistake")
arguments = transformers.TrainingArguments(
    "out",
    per_device_train_batch_size=4,
    num_train_epochs=1,
    train_sampling_strategy="sequential",
    remove_unused_columns=False,
    save_strategy="no",
    report_to="none",
    disable_tqdm=True,
)
kind = KeepingTrainer if "leak" in HABITS else transformers.Trainer
kind(model, arguments, collate, train_dataset=lengths).train()
