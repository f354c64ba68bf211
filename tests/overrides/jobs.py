"""Tiny real jobs on the CPU. Each runs in a process of its own, and says what it ran with."""

import peft
import torch
import transformers
from torch.optim import AdamW

from oomcast.agent import overrides
from oomcast.common.capture.advice import Applied
from oomcast.common.capture.file import Capture, Writer

LENGTH = 24


def run(job, changes, folder):
    path = folder / "capture.jsonl"
    config = transformers.LlamaConfig(
        vocab_size=64, hidden_size=16, intermediate_size=32, num_hidden_layers=2,
        num_attention_heads=2,
    )  # fmt: skip
    transformers.LlamaForCausalLM(config).save_pretrained(folder / "model")
    overrides.install(changes, Writer(path))
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "model")
    shapes, first_layer = [], []
    model.model.embed_tokens.register_forward_pre_hook(
        lambda _, x: shapes.append(tuple(x[0].shape))
    )
    model.model.layers[0].mlp.register_forward_pre_hook(lambda *_: first_layer.append(1))
    seen = globals()[job](model, folder)
    ranks = {layer.r["default"] for layer in model.modules() if hasattr(layer, "lora_A")}
    return seen | {
        "applied": {record.key for record in Capture.load(path).all(Applied)},
        "shape": shapes[0],
        "micro_batches": len(shapes),
        "recomputed": len(first_layer) > len(shapes),
        "dtype": str(model.dtype),
        "attention": model.config._attn_implementation,
        "ranks": ranks,
    }


def rows():
    tokens = torch.arange(LENGTH)
    return [{"input_ids": tokens, "labels": tokens}] * 8


def trainer(model, folder):
    arguments = transformers.TrainingArguments(
        folder / "out", per_device_train_batch_size=4, max_steps=2, save_strategy="no",
        report_to="none", use_cpu=True, disable_tqdm=True,
    )  # fmt: skip
    job = transformers.Trainer(model, arguments, train_dataset=rows())
    job.train()
    return {"optimizer": type(job.optimizer.optimizer).__name__, "seed": arguments.seed}


def adapted(model, folder):
    return trainer(peft.get_peft_model(model, peft.LoraConfig(r=2, task_type="CAUSAL_LM")), folder)


def loop(model, folder):
    loader = torch.utils.data.DataLoader(rows(), batch_size=4, shuffle=True)
    evaluation = torch.utils.data.DataLoader(rows(), batch_size=8)
    optimizer, history = AdamW(model.parameters(), lr=1e-3), []
    model.train()
    for batch in loader:
        loss = model(**batch).loss
        loss.backward()
        history.append(loss)
        optimizer.step()
    return {
        "optimizer": type(optimizer).__name__,
        "trained": sum(p.numel() for group in optimizer.param_groups for p in group["params"]),
        "evaluation_batch": evaluation.batch_size,
        "graphs_kept": sum(loss.requires_grad for loss in history),
    }
