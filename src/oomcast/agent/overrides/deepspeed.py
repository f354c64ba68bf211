"""Changes the ZeRO stage and the offload in the DeepSpeed config of Trainer or accelerate."""

from __future__ import annotations

import os
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING

from oomcast.agent import patching
from oomcast.agent.overrides.requested import RequestedChanges
from oomcast.common.catalog.deepspeed import deepspeed_config, zero_section

if TYPE_CHECKING:
    from accelerate.utils.deepspeed import HfDeepSpeedConfig
    from transformers import TrainingArguments

_KEYS = ("zero", "offload")


def install(requested: RequestedChanges) -> None:
    if not any(key in requested for key in _KEYS):
        return

    @patching.when_imported("accelerate.utils.deepspeed")
    def _(module: ModuleType) -> None:
        # Every config passes here once it is read, whether from a file, a dict or the launcher.
        @patching.wrap(module.HfDeepSpeedConfig, "set_stage_and_offload")
        def _(original: Callable[..., object], self: HfDeepSpeedConfig) -> object:
            values = (requested.take(key) if key in requested else None for key in _KEYS)
            self.config.setdefault("zero_optimization", {}).update(zero_section(*values))
            return original(self)


def add_to(arguments: TrainingArguments, requested: RequestedChanges) -> None:
    """Give a Trainer job a DeepSpeed config, if the changes need one and it has none."""
    has_one = arguments.deepspeed or os.environ.get("ACCELERATE_USE_DEEPSPEED") == "true"
    if any(key in requested for key in _KEYS) and not has_one:
        arguments.deepspeed = deepspeed_config(*map(requested.changes.get, _KEYS))
