"""A small loop of one's own, for the virtual GPU. The arguments name its habits."""

import os
import signal
import sys

import torch
from torch import nn

HABITS = set(sys.argv[1:])
history = []


def collate(lengths):
    rows = [torch.randint(2, 4000, (length,)) for length in lengths]
    ids = nn.utils.rnn.pad_sequence(rows, batch_first=True)
    return {
        "input_ids": ids,
        "attention_mask": (ids > 0).long(),
        "labels": ids.where(ids > 0, -100),
    }


def loss_of(batch):
    logits = model(batch["input_ids"].cuda())
    if "leak" in HABITS:
        history.append(logits.detach())
    return nn.functional.cross_entropy(logits.flatten(0, 1), batch["labels"].cuda().flatten())


torch.manual_seed(0)
model = nn.Sequential(nn.Embedding(4000, 8), nn.Linear(8, 4000)).cuda()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
lengths = [60] * 120
if "long" in HABITS:
    lengths[22], lengths[49] = 400, 3000
if "guard" in HABITS:
    from oomcast.agent.guard.loop import Guard

    guard = Guard(model)
if "sabotage" in HABITS:
    torch.cuda.mem_get_info = None
for batch in torch.utils.data.DataLoader(lengths, 4, collate_fn=collate):
    if "guard" in HABITS:
        guard.backward(loss_of, batch)
    else:
        loss_of(batch).backward()
    optimizer.step()
    optimizer.zero_grad()
if "killed" in HABITS:
    os.kill(os.getpid(), signal.SIGKILL)
print("done")
