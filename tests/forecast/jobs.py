"""Small jobs, each run in a fork of one process, so that torch is imported only once."""

import atexit
import collections
import contextlib
import gc
import importlib
import json
import os
import random
import sys
import traceback

import changing_jobs
import layer_jobs
import rollout_jobs
import torch
import transformers
from accelerate import Accelerator
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset
from transformers import LlavaForConditionalGeneration, MistralForCausalLM, Trainer

from oomcast.agent import startup
from oomcast.common.capture.codec import decode
from oomcast.common.capture.file import Writer
from oomcast.common.capture.request import Request

VOCABULARY, IMAGE_TOKEN, IMAGE_TOKENS = 3000, 5, 4
TEXT = {
    "vocab_size": VOCABULARY,
    "hidden_size": 256,
    "intermediate_size": 1024,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
}


def language_model(window=None, attention="sdpa"):
    config = transformers.MistralConfig(**TEXT, sliding_window=window)
    config._attn_implementation = attention
    return MistralForCausalLM(config).to(torch.bfloat16)


def vision_model():
    tower = transformers.CLIPVisionConfig(
        hidden_size=64, num_hidden_layers=1, num_attention_heads=2, image_size=64, patch_size=32
    )
    config = transformers.LlavaConfig(
        vision_config=tower,
        text_config=transformers.MistralConfig(**TEXT, sliding_window=None),
        image_token_index=IMAGE_TOKEN,
        vision_feature_layer=-1,
    )
    return LlavaForConditionalGeneration(config).to(torch.bfloat16)


def samples(lengths, images=False):
    rows = []
    for row, length in enumerate(lengths):
        ids = torch.full((length,), 10 + row % 1000)
        count = 1 + length % 3 if images else 0
        ids[: count * IMAGE_TOKENS] = IMAGE_TOKEN
        rows.append({"input_ids": ids, "images": count})
    return rows


def collate(rows):
    ids = [row["input_ids"] for row in rows]
    batch = {
        "input_ids": pad_sequence(ids, True, 1),
        "attention_mask": pad_sequence([torch.ones_like(row) for row in ids], True, 0),
        "labels": pad_sequence(ids, True, -100),
    }
    if images := sum(row["images"] for row in rows):
        batch["pixel_values"] = torch.ones(images, 3, 64, 64)
    return batch


class KeepingTrainer(Trainer):
    history = None

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
        if self.history is not None:
            self.history.append(outputs.logits.detach())
        return (loss, outputs) if return_outputs else loss

    def log(self, *args, **kwargs):
        if self.history:
            self.history.clear()
        super().log(*args, **kwargs)


def trainer(
    folder,
    lengths,
    model=None,
    images=False,
    evaluated=(),
    keep=None,
    resume=None,
    stock=False,
    out_of_time_at=None,
    **args,
):
    if out_of_time_at:  # The clock stands still, but jumps to just past the budget at this step.
        recorder = importlib.import_module("oomcast.agent.forecast.record.spans").SpanRecorder
        recorder.elapsed = property(
            lambda self: (self.request.time_budget + 1) * (self.steps >= out_of_time_at)
        )
    defaults = {"per_device_train_batch_size": 2, "num_train_epochs": 1, "save_strategy": "no"}
    arguments = transformers.TrainingArguments(
        folder, report_to="none", remove_unused_columns=False, disable_tqdm=True, **defaults | args
    )
    job = (Trainer if stock else KeepingTrainer)(
        model=vision_model() if images else language_model(**model or {}),
        args=arguments,
        train_dataset=samples(lengths, images),
        eval_dataset=samples(evaluated) if evaluated else None,
        data_collator=collate,
        compute_metrics=(lambda predictions: {"one": 1}) if evaluated else None,
    )
    if keep is not None:
        job.history = collections.deque(maxlen=keep) if keep else []
    if resume:
        job._load_from_checkpoint = lambda *args: None
        transformers.TrainerState(global_step=resume, train_batch_size=2).save_to_json(
            f"{folder}/trainer_state.json"
        )
    job.train(folder if resume else None)


class Endless(IterableDataset):
    def __init__(self, lengths):
        self.rows = samples(lengths)

    def __iter__(self):
        while True:
            yield from self.rows


def loop(
    folder,
    lengths,
    device="cuda",
    seed=0,
    epochs=1,
    accumulation=1,
    stop=None,
    evaluate=None,
    loader="shuffled",
    workers=0,
    scaler=False,
    leak=False,
    ending=None,
):
    """Writes down the first row of each batch that it has trained on."""
    if seed is not None:
        torch.manual_seed(seed)
    model = language_model().to(device, torch.float32 if scaler or device == "cpu" else None)
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer)
    scale = torch.amp.GradScaler(enabled=scaler)
    rows, options = samples(lengths), {"collate_fn": collate, "num_workers": workers}
    loaders = {
        "shuffled": lambda: DataLoader(rows, 2, shuffle=True, **options),
        "ordered": lambda: DataLoader(rows, 2, **options),
        "sharded": lambda: DataLoader(
            rows, 2, sampler=DistributedSampler(rows, 2, 0, False), **options
        ),
        "endless": lambda: DataLoader(Endless(lengths), 2, **options),
        "none": lambda: [collate(rows[at : at + 2]) for at in range(0, len(rows), 2)],
    }
    batches, seen, kept = loaders[loader](), [], []
    for _ in range(epochs):
        for batch in batches:
            batch = {name: tensor.to(device) for name, tensor in batch.items()}
            outputs = model(**batch)
            scale.scale(outputs.loss / accumulation).backward()
            seen.append(list(batch["input_ids"].shape))
            if leak:
                kept.append(outputs.logits.detach())
            if len(seen) % accumulation == 0:
                scale.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                scale.step(optimizer)
                scale.update()
                schedule.step()
                optimizer.zero_grad()
            if evaluate and len(seen) % evaluate[0] == 0:
                model.eval()
                with torch.no_grad():
                    for other in DataLoader(samples(evaluate[1]), 2, collate_fn=collate):
                        model(**{name: tensor.to(device) for name, tensor in other.items()})
                model.train()
            if len(seen) == stop:
                break
    with open(f"{folder}/seen.json", "w") as file:
        json.dump(seen, file)
    if ending:
        raise {"exit": SystemExit(0), "error": ValueError("the script's own")}[ending]


def changed_in_mid_step(folder):
    """Its last step but one changes in the middle, which leaves no time to learn the new steps."""
    model = nn.Sequential(nn.Linear(256, 256), nn.Linear(256, 256)).cuda()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for number, batch in enumerate(DataLoader(torch.ones(8 * 7, 4, 256), None), 1):
        model[0].requires_grad_(number > 8 * 5 + 4)
        model(batch.cuda()).sum().backward()
        if number % 8 == 0:
            optimizer.step()
            optimizer.zero_grad()


def in_turn(folder, trainings):
    """Runs several of the jobs above in one process. Each is a name and its options."""
    for name, options in trainings:
        {"trainer": trainer, "loop": loop}[name](folder, **options)


class TwoPasses(torch.optim.SGD):
    """Takes its gradient at moved weights, as sharpness-aware minimization does."""

    def step(self, closure):
        closure()
        moves = [weight.grad / 2 for weight in self.param_groups[0]["params"]]
        closure()
        return super().step(), moves


def own_loss(folder, lengths, style):
    """Each style is a way in which people's loops differ from the plainest one."""
    torch.manual_seed(0)
    model, teacher = language_model().cuda(), language_model().cuda().requires_grad_(False).eval()
    kind = TwoPasses if style == "two closures" else torch.optim.SGD
    optimizer = kind(model.parameters(), 0.1, momentum=0.9)
    batches = DataLoader(samples(lengths), 2, collate_fn=list if style == "late" else collate)
    accelerator = Accelerator(gradient_accumulation_steps=3 if style == "accelerate" else 1)
    if style == "accelerate":
        model, optimizer, batches = accelerator.prepare(model, optimizer, batches)

    def backward(batch):
        batch = collate(batch) if style == "late" else batch
        ids, labels = batch["input_ids"].cuda(), batch["labels"].cuda()
        logits = model(ids, batch["attention_mask"].cuda()).logits
        logits /= 2
        if style == "selecting":
            logits, labels = logits[labels != -100], labels[labels != -100]
        if style == "teacher":
            with torch.no_grad():
                target = teacher(ids).logits
            logits = logits - target
        loss = nn.functional.cross_entropy(logits.float().flatten(0, -2), labels.flatten())
        optimizer.zero_grad()
        accelerator.backward(loss)
        return loss

    for batch in [*batches] * 2 if style == "listed" else batches:
        with accelerator.accumulate(model):
            if "closure" in style:
                optimizer.step(lambda batch=batch: backward(batch).detach())
                continue
            backward(batch)
            sum(weight.grad.norm() for weight in model.parameters())
            optimizer.step()


def copied_trainer(folder, lengths):
    arguments = transformers.TrainingArguments(folder, gradient_accumulation_steps=2)
    loader = DataLoader(samples(lengths), 2, collate_fn=collate)
    importlib.import_module("copied_trainer").Trainer(language_model(), arguments, loader).train()


def lightning(folder, lengths, evaluated=(), style=None, wide=False, **options):
    torch.manual_seed(0)
    model = language_model().float() if wide else language_model()
    job = importlib.import_module("lightning_job")  # here, since the other jobs do without it
    job.train(folder, model, samples(lengths), samples(evaluated), collate, style, **options)


def generate(folder, window=None, **options):
    model, prompt = language_model(window).cuda(), torch.full((8, 20), 7).cuda()
    model.generate(prompt, attention_mask=torch.ones_like(prompt), **options)


def generate_and_step(folder, **options):
    weight = nn.Parameter(torch.ones(8).cuda())
    weight.sum().backward()
    torch.optim.SGD([weight]).step()
    generate(folder, **options)


def load(folder, gpus=1):
    return [nn.Linear(4096, 4096 * (1 + gpu), device=f"cuda:{gpu}") for gpu in range(gpus)]


def nothing(folder):
    return torch.ones(3)


def run(order):
    os.environ.update(order["env"])
    torch.seed()
    random.seed()
    if order["request"]:
        request = decode(Request, order["request"])
        startup.install(request, Writer(request.capture))
    with contextlib.ExitStack() as stack:
        stack.push(end_like_python)  # An `except` here would be taken for the job's own.
        jobs = vars(changing_jobs) | vars(layer_jobs) | vars(rollout_jobs) | globals()
        jobs[order["job"]](**order["options"])


def end_like_python(kind, error, trace):
    if error is not None and kind is not SystemExit:
        sys.last_value = error
        traceback.print_exception(error)
    atexit._run_exitfuncs()
    os._exit(0)


if __name__ == "__main__":
    of_torch = ("torch._dynamo", "torch._meta_registrations")
    for name in ("oomcast.agent.forecast.record", "datasets", *of_torch):
        importlib.import_module(name)
    gc.freeze()
    replies = os.fdopen(os.dup(1), "w")
    for line in sys.stdin:
        order = json.loads(line)
        if not (child := os.fork()):
            log = os.open(order["log"], os.O_WRONLY | os.O_CREAT)
            os.dup2(log, 1)
            os.dup2(log, 2)
            try:
                run(order)
            finally:
                traceback.print_exc()
                os._exit(1)
        print(os.waitpid(child, 0)[1], file=replies, flush=True)
