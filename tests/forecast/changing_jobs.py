"""A small job that changes in the middle of its run, as a loop or under a Trainer.

`changes` maps the name of each change to the step at which it begins. `random_jobs.py` draws them.
"""

import copy
import itertools

import torch
import transformers
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, IterableDataset

VOCABULARY = 2000


class Model(nn.Module):
    def __init__(self, width=256, counts_to=None):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.body = nn.Sequential(
            nn.Linear(width, 8 * width), nn.GELU(), nn.Linear(8 * width, width)
        )
        self.head = nn.Linear(width, VOCABULARY)
        self.repeats, self.recomputes, self.features = 2, True, None
        self.passes, self.counts_to = 0, counts_to

    def forward(self, input_ids):
        hidden = self.embedding(input_ids)
        deeper = 0
        if self.counts_to is not None:
            self.passes += 1
            deeper = 6 * (self.passes > self.counts_to)
        for _ in range(self.repeats):
            if self.recomputes:
                hidden = checkpoint(self.body, hidden, use_reentrant=False)
            else:
                hidden = self.body(hidden)
        for _ in range(deeper):
            hidden = self.body(hidden)
        if self.features is not None:
            self.features.append(hidden.detach())
        return self.head(hidden)


class Training:
    """The model, its optimizer and its loss, with every way in which they can change."""

    def __init__(self, changes, accumulation):
        self.changes, self.step = changes, 0
        counted = changes.get("counted passes")
        self.model = Model(counts_to=counted and (counted - 1) * accumulation).cuda()
        if "unfreeze" in changes or "new group" in changes:
            self.model.body.requires_grad_(False)
        trained = [
            weight
            for weight in self.model.parameters()
            if weight.requires_grad or "new group" not in changes
        ]
        plain = "new optimizer" in changes or "other optimizer" in changes
        self.optimizer = torch.optim.SGD(trained, 0.1) if plain else torch.optim.AdamW(trained)
        self.spare = torch.optim.AdamW(self.model.parameters())
        self.kept = []

    def on(self, name):
        return self.step >= self.changes.get(name, float("inf"))

    def begin_step(self, step):
        self.step = step
        for name in [name for name, first in self.changes.items() if first == step]:
            self.apply(name)

    def apply(self, name):
        model = self.model
        if name in ("unfreeze", "freeze"):
            model.body.requires_grad_(name == "unfreeze")
        elif name == "new group":
            model.body.requires_grad_(True)
            held = {
                id(weight) for group in self.optimizer.param_groups for weight in group["params"]
            }
            if fresh := [weight for weight in model.parameters() if id(weight) not in held]:
                self.optimizer.add_param_group({"params": fresh})
        elif name == "new optimizer":
            self.optimizer = torch.optim.AdamW(model.parameters())
        elif name == "other optimizer":
            self.optimizer = self.spare
        elif name == "new model":
            self.model = Model(384).cuda()
            self.optimizer = torch.optim.AdamW(self.model.parameters())
        elif name == "no checkpointing":
            model.recomputes = False
        elif name == "deeper":
            model.recomputes, model.repeats = False, 6
        elif name == "model keeps features":
            model.features = []
        elif name == "average of weights":
            self.average = [copy.deepcopy(weight) for weight in model.parameters()]

    def collate(self, lengths):
        return collate(lengths, 2 if self.on("longer data") else 1)

    def loss(self, model, ids):
        if self.on("longer rows"):
            ids = ids.repeat(1, 2)
        if self.on("shorter rows"):
            ids = ids[:, ::2]
        logits = model(ids)
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), ids.flatten())
        first = self.changes.get("heavy for a while", -9)
        once = self.changes.get("heavy once") == self.step
        every = self.changes.get("heavy now and then")
        passing = first <= self.step < first + 5 or once or (every and self.step % every == 0)
        if self.on("more passes") or passing:
            loss = loss + (model(ids) - model(ids)).square().mean()
        if self.on("further term"):
            loss = loss + (logits.softmax(-1) * logits.log_softmax(-1)).mean()
        if self.on("keeps logits"):
            self.kept.append(logits.detach())
        return loss


def collate(lengths, times=1):
    rows = [torch.full((length * times,), 7) for length in lengths]
    return {"input_ids": pad_sequence(rows, batch_first=True)}


def changing_loop(folder, lengths, steps, changes, accumulation=1, loader=True, clears="after"):
    torch.manual_seed(0)
    training = Training(changes, accumulation)
    batches = DataLoader(lengths, 4, collate_fn=training.collate)
    batches = batches if loader else [collate(lengths[at:][:4]) for at in range(0, len(lengths), 4)]
    epochs = itertools.chain.from_iterable(itertools.repeat(batches))
    for step in range(1, steps + 1):
        training.begin_step(step)
        if clears == "before":
            training.optimizer.zero_grad()
        for batch in itertools.islice(epochs, accumulation):
            loss = training.loss(training.model, batch["input_ids"].cuda())
            loss.backward()
        training.optimizer.step()
        if clears == "after":
            training.optimizer.zero_grad()


def changing_trainer(folder, lengths, steps, changes, accumulation=1):
    train(folder, Training(changes, accumulation), lengths, steps, accumulation)


def train(folder, training, lengths, steps, accumulation):
    class Steps(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **kwargs):
            training.begin_step(state.global_step + 1)

    class OwnLoss(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return training.loss(model, inputs["input_ids"])

    arguments = transformers.TrainingArguments(
        folder,
        max_steps=steps,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=accumulation,
        lr_scheduler_type="constant",
        save_strategy="no",
        report_to="none",
        remove_unused_columns=False,
        disable_tqdm=True,
    )
    others = {"callbacks": [Steps()], "optimizers": (training.optimizer, None)}
    OwnLoss(training.model, arguments, training.collate, lengths, **others).train()


def recovering_loop(folder, long_steps, steps=60, handling="skip"):
    """A loop whose batches at `long_steps` are far longer than the others."""
    torch.manual_seed(0)
    training = Training({}, 1)
    lengths = [2048 if step in long_steps else 64 for step in range(1, steps + 1) for _ in range(4)]

    def backward(ids):
        training.loss(training.model, ids.cuda()).backward()

    for batch in DataLoader(lengths, 4, collate_fn=collate):
        failed = False
        try:
            backward(batch["input_ids"])
        except RuntimeError as error:
            if "out of memory" not in str(error):
                raise
            failed = True
        if failed and handling == "stop":
            return
        if failed and handling == "split":
            for row in batch["input_ids"].split(1):
                backward(row)
        if not failed or handling == "split":
            training.optimizer.step()
        training.optimizer.zero_grad()


def hooked_trainer(folder, steps):
    """Its loss needs what a forward hook has seen, so it cannot run on made-up outputs."""
    training, seen = Training({"further term": 30}, 1), []
    training.model.head.register_forward_hook(lambda module, inputs, _: seen.append(inputs[0]))
    plain = training.loss
    training.loss = lambda model, ids: plain(model, ids) + seen.pop().mean()
    train(folder, training, [192] * 4 * steps, steps, 1)


def adversarial_loop(folder, steps, every):
    """Two networks with an optimizer each, of which the second is trained only now and then."""
    torch.manual_seed(0)
    critic, generator = nn.Linear(2048, 2048).cuda(), nn.Linear(2048, 2048).cuda()
    for_critic, for_generator = (torch.optim.Adam(n.parameters()) for n in (critic, generator))
    for step, batch in enumerate(DataLoader(torch.ones(64 * steps, 2048), 64)):
        batch = batch.cuda()
        critic.requires_grad_(True)
        for_critic.zero_grad()
        critic(batch).mean().backward()
        for_critic.step()
        if step % every == 0:
            critic.requires_grad_(False)
            for_generator.zero_grad()
            critic(generator(batch)).mean().backward()
            for_generator.step()


class Stream(IterableDataset):
    def __iter__(self):
        return (self.length for _ in range(4 * 50))


def streaming_loop(folder, longer_from):
    training, stream = Training({}, 1), Stream()
    stream.length = 64
    for step, batch in enumerate(DataLoader(stream, 4, collate_fn=collate), 1):
        training.loss(training.model, batch["input_ids"].cuda()).backward()
        training.optimizer.step()
        training.optimizer.zero_grad()
        stream.length = 512 if step + 1 >= longer_from else 64


def mixed_precision_loop(folder):
    """It has no loader, and evaluates now and then, each call in an autocast block of its own."""
    training, ids = Training({}, 1), torch.full((4, 192), 7).cuda()
    for step in range(1, 41):
        with torch.autocast("cuda", torch.bfloat16):
            loss = training.loss(training.model, ids)
        loss.backward()
        training.optimizer.step()
        training.optimizer.zero_grad()
        if step % 15 == 0:
            training.model.eval()
            for _ in range(5):
                with torch.no_grad(), torch.autocast("cuda", torch.bfloat16):
                    training.model(ids)
            training.model.train()
