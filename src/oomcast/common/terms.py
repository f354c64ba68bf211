"""The closed sets of names that both processes use. Captures and JSON hold them as they are."""

from __future__ import annotations

from typing import Literal, get_args

# "plan" is a dry run behind the write barrier, and "run" is the real job.
Mode = Literal["plan", "run"]

Language = Literal["en", "zh"]

# What a job is doing at one moment.
Phase = Literal["setup", "forward", "backward", "optimizer", "evaluation", "checkpoint"]

# What a tensor is for. A breakdown of memory has one figure for each kind.
Kind = Literal["weights", "gradients", "optimizer", "activations", "attention", "logits", "buffers"]
KINDS: tuple[Kind, ...] = get_args(Kind)

# A way in which the guard saves memory without changing the training.
Technique = Literal[
    "expandable",  # the allocator's expandable segments
    "chunked",  # the loss is computed a tile of logits at a time
    "split",  # a micro-batch runs as several smaller ones
    "cached",  # gradient caching, for a loss that couples its rows
    "fused",  # fused attention in place of eager attention
    "recompute",  # activation checkpointing
    "offload",  # saved activations move to the host
    "evaluation",  # an evaluation batch runs as several smaller ones
    "host",  # predictions are collected on the host
]
