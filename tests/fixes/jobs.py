"""Small Trainer jobs, each with one thing that may make a fix change its training.

`python jobs.py NAME` trains one. `python jobs.py` really trains each on the CPU, as it is and with
its fix, and prints the traits that were recorded and how the change in the weights differs.
"""

import json
import sys
import tempfile

import torch
import transformers
from torch.nn import functional
from transformers import Trainer, TrainingArguments

SIZES = {
    "vocab_size": 64, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1,
    "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8, "use_cache": False,
    "initializer_range": 0.5, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2,
}  # fmt: skip


def token_losses(model, inputs, reduction):
    logits = model(input_ids=inputs["input_ids"]).logits[:, :-1].flatten(0, 1)
    return functional.cross_entropy(logits, inputs["labels"][:, 1:].flatten(), reduction=reduction)


class Logs(Trainer):
    def compute_loss(self, model, inputs, *args, **kwargs):
        loss = super().compute_loss(model, inputs, *args, **kwargs)
        self.last = loss.detach()
        return loss


class IgnoresCount(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return token_losses(model, inputs, "mean")


class DropsCount(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return model(**inputs).loss


class Averaged(IgnoresCount):
    def train(self):
        self.model_accepts_loss_kwargs = False
        return super().train()


class AddsTermLate(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        output = model(**inputs, num_items_in_batch=num_items_in_batch)
        return (
            output.loss + output.logits.square().mean() if self.state.global_step else output.loss
        )


class ScalesByRows(Trainer):
    def compute_loss(self, model, inputs, **kwargs):
        return super().compute_loss(model, inputs, **kwargs) * len(inputs["labels"])


class Centres(torch.nn.Module):
    def forward(self, hidden):
        return hidden - hidden.mean(0)


def llama(norm=None, attention="sdpa"):
    config = transformers.LlamaConfig(**SIZES, attn_implementation=attention)
    model = transformers.LlamaForCausalLM(config)
    model.model.norm = norm or model.model.norm
    return model


def mixtral(balanced):
    config = transformers.MixtralConfig(
        **SIZES, num_local_experts=4, output_router_logits=balanced, router_aux_loss_coef=0.5
    )
    return transformers.MixtralForCausalLM(config)


def gemma2(cap, attention):
    config = transformers.Gemma2Config(
        **SIZES, attn_logit_softcapping=cap, query_pre_attn_scalar=1, attn_implementation=attention
    )
    return transformers.Gemma2ForCausalLM(config)


LENGTH = 12
# By name: the trainer and the model. The fix is a smaller batch with accumulation.
ACCUMULATING = {
    "stock": (Trainer, llama),
    "logs": (Logs, llama),
    "experts": (Trainer, lambda: mixtral(balanced=False)),
    "ignores_count": (IgnoresCount, llama),
    "drops_count": (DropsCount, llama),
    "averaged": (Averaged, llama),
    "late_term": (AddsTermLate, llama),
    "scales_by_rows": (ScalesByRows, llama),
    "router": (Trainer, lambda: mixtral(balanced=True)),
    "batch_norm": (Trainer, lambda: llama(torch.nn.BatchNorm1d(LENGTH))),
    "own_layer": (Trainer, lambda: llama(Centres())),
}
# By name: the model, given its attention. The fix is SDPA in place of eager attention.
ATTENDING = {
    "plain_softmax": lambda attention: llama(attention=attention),
    "cap_off": lambda attention: gemma2(None, attention),
    "capped": lambda attention: gemma2(2.0, attention),
}


def train(kind, make, batch_size=4, steps=2, **options):
    """Train, and return the change in the weights."""
    torch.manual_seed(0)
    rows = torch.randint(3, 64, (16, LENGTH))
    labels = rows.masked_fill(torch.arange(LENGTH) < torch.randint(1, 9, (16, 1)), -100)
    data = [{"input_ids": row, "labels": label} for row, label in zip(rows, labels, strict=True)]
    model = make()
    before = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    arguments = TrainingArguments(
        tempfile.mkdtemp(),
        per_device_train_batch_size=batch_size,
        gradient_accumulation_steps=4 // batch_size,
        max_steps=steps,
        learning_rate=0.01,
        max_grad_norm=0,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        **{"optim": "sgd", **options},
    )
    kind(model, arguments, train_dataset=data).train()
    return torch.cat([weight.detach().flatten().cpu() for weight in model.parameters()]) - before


def compare_all():
    from oomcast.agent.forecast.record import traits

    class Writer(list):
        def write(self, *records):
            self.extend(record.id for record in records)

    def difference(before, after):
        error, growth = (after - before).norm() / before.norm(), after.norm() / before.norm()
        return {"error": float(error), "growth": float(growth)}

    found = {}
    for name, job in ACCUMULATING.items():
        traits.install(seen := Writer())
        found[name] = difference(train(*job), train(*job, batch_size=2)) | {"traits": list(seen)}
    for name, make in ATTENDING.items():
        eager, sdpa = (train(Trainer, lambda: make(kernel)) for kernel in ("eager", "sdpa"))  # noqa: B023
        seen = list(traits.attention_traits(make("eager")))
        found[name] = difference(eager, sdpa) | {"traits": seen}
    print(json.dumps(found))


if __name__ == "__main__":
    if len(sys.argv) == 1:
        compare_all()
    elif sys.argv[1] in ATTENDING:
        train(Trainer, lambda: ATTENDING[sys.argv[1]]("eager"))
    else:
        train(*ACCUMULATING[sys.argv[1]], **json.loads(sys.argv[2] if sys.argv[2:] else "{}"))
