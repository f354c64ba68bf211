"""The guard's gradients with TRL's trainers, or the stock one, in another environment.

PYTHONPATH=src:tests ENVIRONMENT/bin/python benchmarks/guard_versions.py SFT:split text:chunked
"""

import sys
import tempfile

import torch
import transformers
from guard import jobs
from torch.optim.optimizer import register_optimizer_step_pre_hook

from oomcast.agent.guard.callback import GuardCallback


def tokenizer():
    import tokenizers

    words = {f"w{index}": index for index in range(jobs.VOCABULARY)}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w2"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="w1", eos_token="w0"
    )


def trl_trainer(name, model, folder):
    import datasets
    import trl

    def words(row, part):
        return "".join(f" w{index}" for index in row["ids"][part].tolist()) + " "

    parts = {"prompt": slice(6), "chosen": slice(6, None), "rejected": slice(9, None)}
    if name == "SFT":
        parts = {"prompt": slice(6), "completion": slice(6, None)}
    rows = [{key: words(row, part) for key, part in parts.items()} for row in jobs.samples("", 24)]
    args = getattr(trl, f"{name}Config")(
        folder, max_steps=2, per_device_train_batch_size=6, gradient_accumulation_steps=2,
        optim="sgd", learning_rate=0.05, bf16=False, use_cpu=True, report_to="none",
        save_strategy="no", disable_tqdm=True,
    )  # fmt: skip
    extra = {"ref_model": jobs.build("text")} if name == "DPO" else {}
    data = datasets.Dataset.from_list(rows)
    return getattr(trl, f"{name}Trainer")(
        model, args=args, train_dataset=data, processing_class=tokenizer(), **extra
    )


def gradients(name, technique):
    kind, found = name if name.islower() else "text", {}
    model = jobs.build(kind, attention="eager")

    def keep(*_):
        named = model.named_parameters()
        found.update({(len(found), n): p.grad.clone() for n, p in named if p.grad is not None})

    with (
        tempfile.TemporaryDirectory() as folder,
        jobs.listening(watch_only=not technique) as events,
    ):
        make = jobs.make_trainer if name.islower() else trl_trainer
        trainer = make(name, jobs.wall(model, technique) if technique else model, folder)
        trainer.add_callback(GuardCallback())
        with register_optimizer_step_pre_hook(keep):
            trainer.train()
    return found, jobs.Outcome(trainer, [], events).kinds


if __name__ == "__main__":
    print("torch", torch.__version__, "transformers", transformers.__version__)
    for scenario in sys.argv[1:]:
        name, technique = scenario.split(":")
        (plain, _), (guarded, kinds) = gradients(name, ""), gradients(name, technique)
        error = jobs.worst_error(guarded, plain)
        print(f"{scenario:20} gradient error {error:.1e}  {' '.join(sorted(kinds))}")
