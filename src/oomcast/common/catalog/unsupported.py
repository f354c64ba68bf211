"""The frameworks whose jobs `plan` cannot forecast yet, and how to know them before they start."""

from __future__ import annotations

import itertools
import os
from collections.abc import Sequence

# A job that imports one of these trains with that framework. Others may import the rest of each
# package, as a reward function does verl's graders.
MODULES = {
    "verl.trainer": "verl",
    "openrlhf.cli": "OpenRLHF",
    "openrlhf.trainer": "OpenRLHF",
    "swift.megatron": "Megatron-SWIFT",
    "megatron.training": "Megatron",
}
# For a module, the function with which a job begins what a dry run cannot follow.
CALLS = {
    "ray": ("init", "Ray"),
    "megatron.core.parallel_state": ("initialize_model_parallel", "Megatron"),
    "trl.generation.async_vllm_client": ("AsyncVLLMClient.__init__", "TRL's asynchronous GRPO"),
}
# Programs, each with the subcommands that do so.
PROGRAMS = {
    "ray": (("start", "job", "up", "submit"), "Ray"),
    "megatron": (("sft", "pt", "rlhf"), "Megatron-SWIFT"),
    "swift": (("rollout",), "`swift rollout`"),
}


def in_command(words: Sequence[str]) -> str | None:
    """Return the name of such a framework, if a command runs its module or its program."""
    for word, following in itertools.pairwise(words):
        if word == "-m" and (name := MODULES.get(".".join(following.split(".")[:2]))):
            return name
    subcommands, name = PROGRAMS.get(os.path.basename(words[0]) if words else "", ((), ""))
    return name if any(word in subcommands for word in words[1:2]) else None
