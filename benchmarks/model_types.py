"""Run one training step of every causal model type in transformers, cut to two layers.

Usage: python benchmarks/model_types.py [REGEX]
"""

from __future__ import annotations

import os
import re
import signal
import sys
import traceback
import warnings
from typing import Any

import torch

from oomcast.agent import virtual_gpu
from oomcast.common.capture.request import Request
from oomcast.common.catalog.gpus import find_gpu

LAYERS, MARK, SECONDS = 2, 150, 120
DEPTHS = "num_hidden_layers num_layers n_layer n_layers decoder_layers encoder_layers depth"
# Some default configs leave these for a checkpoint to give.
UNSET = {"head_dim": 64, "num_key_value_heads": 4, "num_experts_per_tok": 2, "n_routed_experts": 8}


class Notes:
    def __init__(self) -> None:
        self.guesses: list[str] = []

    def write(self, note: Any) -> None:
        if getattr(note, "kind", None) == "guess":
            self.guesses.append(os.path.basename(note.site))


def cut(config: Any) -> None:
    """Lists with an entry for each layer are cut too."""
    depth = getattr(config, "num_hidden_layers", None)
    for name, value in list(vars(config).items()):
        if hasattr(value, "model_type"):
            cut(value)
        elif value is None and name in UNSET:
            vars(config)[name] = UNSET[name]
        elif name in DEPTHS.split() and isinstance(value, int):
            vars(config)[name] = min(value, LAYERS)
        elif isinstance(value, list) and len(value) == depth:
            vars(config)[name] = [value[0], next((v for v in value if v != value[0]), value[0])]


def step(transformers: Any, model_type: str) -> int:
    config = transformers.AutoConfig.for_model(model_type)
    cut(config)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    optimizer = torch.optim.AdamW(model.cuda().train().parameters())
    ids = torch.randint(10, 100, (2, 128)).cuda()
    mask = torch.ones_like(ids)
    mask[1, 100:] = 0
    with torch.autocast("cuda", torch.bfloat16):
        loss = model(input_ids=ids, attention_mask=mask, labels=ids, use_cache=False).loss
    loss.backward()
    optimizer.step()
    assert any(
        parameter.grad is not None and parameter.grad.is_cuda for parameter in model.parameters()
    )
    return int(torch.cuda.max_memory_allocated())


def main(only: str = "") -> int:
    notes: Any = Notes()
    virtual_gpu.install(Request(gpu_spec=find_gpu("h100")), notes)
    import transformers
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    from oomcast.agent.forecast.record import owners
    from oomcast.agent.virtual_gpu.machine import machine

    owners.models.install(machine.journal)
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    names = [name for name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES if re.search(only, name)]
    signal.signal(signal.SIGALRM, lambda *_: sys.exit("took too long"))
    passed = 0
    for name in names:
        signal.alarm(SECONDS)
        try:
            step(transformers, name)
            passed += 1
        except (Exception, SystemExit) as error:
            where = traceback.extract_tb(error.__traceback__)[-1]
            print(f"{name}: {error!r:.150} at {os.path.basename(where.filename)}:{where.lineno}")
            if os.environ.get("OOMCAST_DEBUG"):
                traceback.print_exc()
        if notes.guesses:
            print(f"{name}: branches on a computed value at {', '.join(notes.guesses)}")
        notes.guesses.clear()
        machine.journal.drain()
    print(f"{passed} of {len(names)} model types ran a step")
    return int(passed < min(MARK, len(names)))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
