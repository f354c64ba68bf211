"""Takes an optimizer step with a state that was saved, and a weight whose storage was garbage."""

import gc

import torch

model = torch.nn.Linear(4096, 4096, bias=False).cuda()
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(3):
    model(torch.ones(2, 4096, device="cuda")).sum().backward()
    optimizer.step()
    before = torch.cuda.memory_allocated()
    torch.save(optimizer.state_dict(), "optimizer.pt")
    cycle = [model.weight.untyped_storage()]
    cycle.append(cycle)
    del cycle
    gc.collect()
    assert torch.cuda.memory_allocated() == before
