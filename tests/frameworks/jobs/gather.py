"""Gathers tensors that require gradients, as ZeRO 3 and contrastive losses do."""

import torch
import torch.distributed as dist

dist.init_process_group("nccl")
model = torch.nn.Linear(64, 64).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(3):
    own = model(torch.ones(4, 64, device="cuda"))
    whole, parts = torch.empty(8, 64, device="cuda"), [torch.empty_like(own) for _ in range(2)]
    dist.all_gather_into_tensor(whole, own)
    dist.all_gather(parts, own)
    own.sum().backward()
    optimizer.step()
