"""The output layer and loss, forward and backward: memory and time beside the alternatives.

8,192 tokens, a vocabulary of 128,256, a frozen head, and half the labels ignored. On a GPU:
    python benchmarks/guard_loss.py
Without one, memory is counted at full size on the virtual GPU, and time is the CPU's on less:
    python benchmarks/guard_loss.py --virtual;  python benchmarks/guard_loss.py --tokens 512
"""

import argparse
import statistics
import time

import torch
from torch.nn import functional

from oomcast.agent import virtual_gpu
from oomcast.common.capture.request import Request
from oomcast.common.catalog.gpus import find_gpu


def stock(head, hidden, labels):
    return functional.cross_entropy(head(hidden).float(), labels)


def chunked(head, hidden, labels, tile=None):
    from oomcast.agent.guard.techniques import chunked_loss
    from oomcast.agent.guard.techniques.head import lazy_heads

    with lazy_heads([head], tile or chunked_loss.TILE):
        return stock(head, hidden, labels)


def liger(head, hidden, labels):
    from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

    return LigerFusedLinearCrossEntropyLoss()(head.weight, hidden, labels)


def cut_cross_entropy(head, hidden, labels):
    from cut_cross_entropy import linear_cross_entropy

    return linear_cross_entropy(hidden, head.weight, labels)


def measure(loss, head, hidden, labels, repeats):
    """The most bytes held beyond the inputs, and the median seconds after a first call."""
    on_gpu, seconds = hidden.is_cuda, []
    for _ in range(repeats + 1):
        hidden.grad = None
        if on_gpu:
            torch.cuda.synchronize()
            torch.cuda.reset_peak_memory_stats()
        before, clock = on_gpu and torch.cuda.memory_allocated(), time.perf_counter
        began = clock() if on_gpu else time.process_time()
        loss(head, hidden, labels).backward()
        if on_gpu:
            torch.cuda.synchronize()
        seconds.append((clock() if on_gpu else time.process_time()) - began)
    held = torch.cuda.max_memory_allocated() - before if on_gpu else None
    return held, statistics.median(seconds[1:])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--hidden", type=int, default=2048)
    parser.add_argument("--virtual", action="store_true")
    options = parser.parse_args()
    real = torch.cuda.is_available() and not options.virtual
    if options.virtual:
        virtual_gpu.install(Request(gpu_spec=find_gpu("h100")), None)
    device, dtype = ("cuda", torch.bfloat16) if real or options.virtual else ("cpu", torch.float32)
    head = torch.nn.Linear(options.hidden, 128_256, False, device, dtype).requires_grad_(False)
    hidden = torch.randn(options.tokens, options.hidden, device=device, dtype=dtype)
    labels = torch.randint(128_256, (options.tokens,))
    labels[: options.tokens // 2] = -100
    inputs = head, hidden.requires_grad_(), labels.to(device)
    losses = {"stock": stock, "oomcast": chunked}
    if real:
        for power in (24, 25, 27, 28):
            losses[f"oomcast, tile 2**{power}"] = lambda *a, p=power: chunked(*a, tile=2**p)
        losses |= {"Liger": liger, "cut-cross-entropy": cut_cross_entropy}
    where = torch.cuda.get_device_name() if real else "virtual H100" if options.virtual else "CPU"
    print(f"{where}, torch {torch.__version__}, {options.tokens} tokens, hidden {options.hidden}")
    for name, loss in losses.items():
        try:
            held, seconds = measure(loss, *inputs, repeats=20 if real else 1)
        except ImportError:
            print(f"{name:22} not installed")
            continue
        except Exception as error:  # The later losses are still worth measuring.
            print(f"{name:22} FAILED: {error!r}")
            continue
        memory = "not measured" if held is None else f"{held / 2**20:,.0f} MiB"
        duration = "not measured" if options.virtual else f"{1000 * seconds:,.1f} ms"
        print(f"{name:22} {memory:>14} {duration:>14}")


if __name__ == "__main__":
    main()
