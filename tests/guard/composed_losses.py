"""Composes a loss of a script's own from coupled, scheduled, weighted and stateful terms.

`trial` trains with it on the virtual GPU: once unguarded, and once under a tight limit, where one
more allocation may be made to fail.
"""

import collections
import itertools
import random
import types
from unittest import mock

import torch
import transformers
from guard import jobs, on_virtual
from torch.nn import functional

from oomcast.agent.guard.loop import Guard
from oomcast.agent.virtual_gpu.machine import machine

STEPS, ROWS = 3, 8


def log_probs(out, batch):
    """Each row's mean log-probability, as preference losses compute it."""
    labels = batch["labels"][:, 1:]
    scores = out.logits[:, :-1].log_softmax(-1).gather(2, labels.clamp(min=0)[..., None])[..., 0]
    return (scores * (labels >= 0)).sum(1) / (labels >= 0).sum(1)


def pooled(out, layer=-1):
    return functional.normalize(out.hidden_states[layer][:, :24].mean(1), dim=-1)


def stock(kept, out, batch):
    return out.loss


def token_weights(kept, out, batch):
    lengths = batch["attention_mask"].sum(1, keepdim=True)
    weights = (1 + 4 * (lengths == lengths.max())) * (batch["labels"][:, 1:] >= 0)
    logits = out.logits[:, :-1].transpose(1, 2)
    each = functional.cross_entropy(logits, batch["labels"][:, 1:], reduction="none")
    return (each * weights).sum() / weights.sum()


def class_weights(kept, out, batch):
    weights = torch.linspace(0.1, 3, out.logits.shape[-1], device=out.logits.device)
    logits = out.logits[:, :-1].flatten(0, 1)
    return functional.cross_entropy(logits, batch["labels"][:, 1:].flatten(), weight=weights)


def row_weights(kept, out, batch):
    return -(log_probs(out, batch) * (batch["attention_mask"].sum(1) / 40).softmax(0)).sum()


def in_batch_negatives(kept, out, batch):
    left, right = pooled(out).chunk(2)
    return functional.cross_entropy(left @ right.T / 0.1, torch.arange(ROWS // 2).to(left.device))


def pairs(kept, out, batch):
    chosen, rejected = log_probs(out, batch).chunk(2)
    return -functional.logsigmoid(5 * (chosen - rejected)).mean()


def rare_hinge(kept, out, batch):
    scores, lengths = log_probs(out, batch), batch["attention_mask"].sum(1)
    far = lengths[:, None] - lengths > 50
    return (far * functional.relu(1 - scores[:, None] + scores)).sum() / far.sum().clamp(min=1)


def middle_variance(kept, out, batch):
    return 10 * pooled(out, layer=1).var(0).sum()


def batch_entropy(kept, out, batch):
    shares = out.logits[:, :8].softmax(-1).mean((0, 1))
    return 10 * (shares * shares.log()).sum()


def second_call(kept, out, batch):
    other = kept.model(input_ids=batch["input_ids"].flip(0)[:, :40], output_hidden_states=True)
    return (pooled(out) @ pooled(other).T).logsumexp(1).mean()


def own_teacher(kept, out, batch):
    with torch.no_grad():
        teacher = kept.model(input_ids=batch["input_ids"].roll(1, 0)).logits
    scores, targets = out.logits.log_softmax(-1), (4 * teacher).softmax(-1)
    return functional.kl_div(scores, targets, reduction="batchmean") / 40


def running_baseline(kept, out, batch):
    reward = batch["attention_mask"].sum(1) / 100
    loss = -((reward - getattr(kept, "baseline", 0)) * log_probs(out, batch)).mean()
    kept.baseline = 0.5 * getattr(kept, "baseline", 0) + 0.5 * reward.mean()
    return loss


def centre_in_place(kept, out, batch):
    kept.centre.lerp_(pooled(out).detach().mean(0), 0.5)
    return (pooled(out) - kept.centre).square().sum(1).mean()


def queue(kept, out, batch):
    kept.queue.append(pooled(out).detach())
    return (pooled(out) @ torch.cat(list(kept.queue)).T / 0.2).logsumexp(1).mean()


def own_generator(kept, out, batch):
    noise = torch.rand(ROWS, generator=kept.generator).to(batch["labels"].device)
    return -(noise * kept.random.random() * log_probs(out, batch)).mean()


def large_bank(kept, out, batch):
    kept.bank[:ROWS] += pooled(out).detach()
    return (pooled(out) * kept.bank[:ROWS]).sum(1).mean()


def iterator(kept, out, batch):
    return next(kept.factors) * out.loss


TERMS = [
    *(stock, token_weights, class_weights, row_weights),
    *(in_batch_negatives, pairs, rare_hinge, middle_variance, batch_entropy),
    *(second_call, own_teacher),
    *(running_baseline, centre_in_place, queue, own_generator, large_bank, iterator),
]
# A term's coefficient, from the number of calls so far.
SCHEDULES = {
    "constant": lambda calls: 1.0,
    "warm-up": lambda calls: min(1.0, calls / 3),
    "late": lambda calls: float(calls >= 2),
    "alternating": lambda calls: calls % 2,
}


def compose(model, terms, tally):
    kept = types.SimpleNamespace(
        model=model,
        centre=torch.zeros(32, device="cuda"),
        queue=collections.deque(maxlen=3),
        generator=torch.Generator().manual_seed(0),
        random=random.Random(0),
        bank=torch.zeros(2**14, 32, device="cuda"),
        factors=itertools.cycle([1.0, 0.2, 2.0]),
    )
    calls = 0

    def loss_of(batch):
        nonlocal calls
        tally()
        out = model(**batch, output_hidden_states=True)
        total = 0.1 * out.loss + sum(
            factor(calls) * term(kept, out, batch) for term, factor in terms
        )
        calls += 1
        return total

    return loss_of


def train(spec, guarded, failing=None):
    """The change in the weights, the guard's events, and the number of calls of the loss."""
    model = jobs.build("text", spec.lora, intermediate_size=1024, num_hidden_layers=2).cuda()
    if spec.checkpointing is not None:
        model.gradient_checkpointing_enable({"use_reentrant": spec.checkpointing})
    before = torch.cat([weight.detach().cpu().flatten() for weight in model.parameters()])
    tally = mock.Mock()  # The guard does not look into a library's object.
    loss_of = compose(model, [(term, SCHEDULES[name]) for term, name in spec.terms], tally)
    rows = jobs.samples("text", ROWS * STEPS * spec.accumulation, 160, 60)
    spec.allocations = Allocations(failing)
    if spec.trainer:
        events = with_trainer(model, loss_of, rows, spec.accumulation, guarded)
    else:
        events = with_loop(model, loss_of, rows, spec.accumulation, guarded)
    after = torch.cat([weight.detach().cpu().flatten() for weight in model.parameters()])
    model.cpu()
    return after - before, events, tally.call_count


def with_trainer(model, loss_of, rows, accumulation, guarded):
    class Composed(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return loss_of(inputs)

    settings = {"per_device_train_batch_size": ROWS, "gradient_accumulation_steps": accumulation}
    with mock.patch.dict(jobs.TRAINERS, text=Composed):
        return jobs.train(
            "text", model, guard=guarded, rows=rows, max_steps=STEPS, **settings
        ).events


def with_loop(model, loss_of, rows, accumulation, guarded):
    collate, optimizer = jobs.collator("text"), torch.optim.SGD(model.parameters(), 0.05)
    batches = (collate(rows[at : at + ROWS]) for at in range(0, len(rows), ROWS))
    with jobs.listening(watch_only=not guarded) as events:
        guard = Guard(model.train())
        for _ in range(STEPS):
            step = itertools.islice(batches, accumulation)
            guard.backward(loss_of, *({k: v.cuda() for k, v in batch.items()} for batch in step))
            optimizer.step()
            optimizer.zero_grad()
    return events


class Allocations(on_virtual.Allocations):
    """Fails one allocation of a forward or backward pass, in a Trainer or in a loop."""

    INSIDE = ("training_step", "run")

    def __init__(self, at):
        super().__init__(None, at)


def open_workspaces():
    """Have cuBLAS allocate its workspaces. Made in a run, they would pin that run's segments."""
    square = torch.ones(8, 8, device="cuda", requires_grad=True)
    (square @ square).sum().backward()


def trial(seed):
    chance = random.Random(seed)
    spec = types.SimpleNamespace(
        terms=[(term, chance.choice([*SCHEDULES])) for term in chance.sample(TERMS, 3)],
        trainer=chance.random() < 0.6,
        lora=chance.random() < 0.3,
        checkpointing=chance.choice([None, None, None, False, True]),
        accumulation=chance.choice([1, 1, 2]),
    )
    result = {"seed": seed, "terms": [f"{term.__name__} ({name})" for term, name in spec.terms]}
    try:
        on_virtual.limit_to(on_virtual.GPU.capacity)
        open_workspaces()
        plain, _, calls = train(spec, guarded=False)
        peak, resident = torch.cuda.max_memory_allocated(), torch.cuda.memory_allocated()
        failing = chance.randrange(spec.allocations.count) if chance.random() < 0.6 else None
        on_virtual.limit_to(resident + 2**23 + chance.uniform(0.5, 0.85) * (peak - resident))
        guarded, events, guarded_calls = train(spec, guarded=True, failing=failing)
    except torch.cuda.OutOfMemoryError as error:
        return {**result, "stopped": str(error).partition("\n")[0]}
    finally:
        machine.before_allocate = None
    said = [event for event in events if hasattr(event, "text")]
    return {
        **result,
        "error": float((guarded - plain).norm() / plain.norm()),
        "kinds": sorted({event.kind for event in said}),
        "extra_calls": guarded_calls - calls,
        "told": any(event.text.id == "guard.called_again" for event in said),
    }


def holds(result):
    """Whether a trial kept the promise: the same weights, or a stop with its reason."""
    if "stopped" in result:
        return result["stopped"].startswith("oomcast: Step")
    return result["error"] <= 1e-4 and (result["told"] or not result["extra_calls"])
