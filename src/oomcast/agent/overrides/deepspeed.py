"""The ZeRO stage and offload, in a config that Trainer or accelerate reads."""

from __future__ import annotations

import os
from typing import Any

from oomcast.agent import patching
from oomcast.agent.overrides.requested import RequestedChanges
from oomcast.common.catalog.deepspeed import deepspeed_config, zero_section

_KEYS = ("zero", "offload")


def install(requested: RequestedChanges) -> None:
    if not any(key in requested for key in _KEYS):
        return

    @patching.when_imported("accelerate.utils.deepspeed")
    def _(module: Any) -> None:
        # Every config passes here once it is read, whether from a file, a dict or the launcher.
        @patching.wrap(module.HfDeepSpeedConfig, "set_stage_and_offload")
        def _(original: Any, self: Any) -> Any:
            values = (requested.take(key) if key in requested else None for key in _KEYS)
            self.config.setdefault("zero_optimization", {}).update(zero_section(*values))
            return original(self)


def add_to(arguments: Any, requested: RequestedChanges) -> None:
    """Gives a Trainer job that has no DeepSpeed config one."""
    has_one = arguments.deepspeed or os.environ.get("ACCELERATE_USE_DEEPSPEED") == "true"
    if any(key in requested for key in _KEYS) and not has_one:
        arguments.deepspeed = deepspeed_config(*map(requested.changes.get, _KEYS))
