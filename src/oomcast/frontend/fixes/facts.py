"""What the rules about fixes know of a job, whether that came from a forecast or from a log."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from oomcast.common.terms import TraitId

# What a log shows of the machine, the kind of job and the failure. It decides which fixes apply.
Circumstance = Literal[
    "windows",
    "wsl",
    "unified",  # the GPU uses the machine's RAM
    "not_cuda",  # an accelerator other than NVIDIA's or AMD's
    "apple",
    "unguarded",  # `plan` works with this job, but the guard of `run` stays off
    "unsupported",  # `plan` and `run` do not work with this job
    "too_old",  # and the only reason is the age of its libraries
    "own_loop",  # the traceback shows that there is no Trainer
    "sharded",  # each GPU holds a part of the weights, by ZeRO-3, FSDP or tensor parallelism
    "diffusion",
    "has_blocks",  # a diffusion transformer, whose blocks can be swapped out
    "rollouts",  # the job generates its batches
    "dynamic_batch",  # a micro-batch is a number of tokens, and not of rows
    "colocated",  # the engine and the trainer share their GPUs
    "engine_sleeps",
    "engine_starved",  # the engine has too little memory for its KV cache
    "engine_short",  # it has a cache, but not for the longest sequence allowed
    "engine_loading",  # it failed on its weights, whose size its share does not change
    "engine_failed",  # it was the engine that failed, and not the trainer
    "exporting",
    "saving",
    "resuming",
    "pinning",
    "offloaded_activations",  # the pinned memory was for Unsloth's checkpointing
    "in_sdpa",  # it failed inside PyTorch's `scaled_dot_product_attention`, or making its mask
    "workers",  # the data loader has processes of its own
    "killed",  # nothing says why
]


@dataclass(frozen=True)
class JobFacts:
    """A job as it is before any fix. Each default is what is assumed when nothing is known."""

    # The values that it runs with, by the names in `SETTINGS` or in a log's `KEYS`, if known.
    settings: Mapping[str, Any] = field(default_factory=dict)
    complete: bool = False  # all of its settings were seen, so one that is left out is off
    has_trainer: bool = False  # it uses transformers' Trainer, by itself or in a framework
    has_lightning: bool = False  # whose Trainer has keys for accumulation and autocast alone
    trains_all_weights: bool = True  # and not only adapters
    counts_items: bool = False  # `num_items_in_batch` was seen to reach the loss
    rollout_loss: str | None = None  # as in `Setup`, if the job generates its batches
    traits: frozenset[TraitId] = frozenset()
    step_lengths: Sequence[int] = ()  # of each step's longest batch, in tokens

    gpus: int = 1
    parallelism: str = ""  # as `Setup.parallelism` spells it; a log does not show it
    deepspeed: bool = False
    fsdp: bool = False
    supports_bf16: bool = True
    supports_sdpa: bool = True

    versions: Mapping[str, tuple[int, ...]] = field(default_factory=dict)  # those that are known
    circumstances: frozenset[Circumstance] = frozenset()  # Only a log gives these.

    def get(self, setting: str) -> Any:
        """Return the value of a setting, or None if it is off or not known."""
        return self.settings.get(setting)
