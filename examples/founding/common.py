"""What the five scripts share: models that are only a config, and rows of made-up tokens."""

import tempfile

import torch
from transformers import HfArgumentParser, TrainingArguments

PAD = 1


def arguments(**settings):
    """The reporter's settings. Any of them can be changed on the command line."""
    parser = HfArgumentParser(TrainingArguments)
    parser.set_defaults(save_strategy="no", remove_unused_columns=False, **settings)
    return parser.parse_args_into_dataclasses()[0]


def folder_of(config):
    """A forecast reads no weights, so a folder with a config is a whole model."""
    folder = tempfile.mkdtemp()
    config.save_pretrained(folder)
    return folder


def tokens(length):
    return torch.arange(length) % 900 + 10


def padded(rows, multiple=1):
    longest = -(-max(len(row["input_ids"]) for row in rows) // multiple) * multiple
    ids = torch.full((len(rows), longest), PAD)
    for line, row in zip(ids, rows, strict=True):
        line[: len(row["input_ids"])] = row["input_ids"]
    mask = ids != PAD
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}


def zero(stage, **options):
    return {
        "zero_optimization": {"stage": stage, **options},
        "bf16": {"enabled": "auto"},
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": "auto",
        "gradient_clipping": "auto",
    }
