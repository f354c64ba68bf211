"""The ZeRO stage and offload, in a config that Trainer or accelerate reads."""

from __future__ import annotations

import os
from typing import Any

from oomcast.agent import patching
from oomcast.agent.overrides.requested import Wanted
from oomcast.common.catalog.frameworks import deepspeed_config, zero_section

_KEYS = ("zero", "offload")


def install(wanted: Wanted) -> None:
    if not any(key in wanted for key in _KEYS):
        return

    @patching.when_imported("accelerate.utils.deepspeed")
    def _(module: Any) -> None:
        # Every config passes here once it is read, whether from a file, a dict or the launcher.
        @patching.wrap(module.HfDeepSpeedConfig, "set_stage_and_offload")
        def _(original: Any, self: Any) -> Any:
            values = (wanted.take(key) if key in wanted else None for key in _KEYS)
            self.config.setdefault("zero_optimization", {}).update(zero_section(*values))
            return original(self)


def add_to(arguments: Any, wanted: Wanted) -> None:
    """Gives a Trainer job that has no DeepSpeed config one."""
    has_one = arguments.deepspeed or os.environ.get("ACCELERATE_USE_DEEPSPEED") == "true"
    if any(key in wanted for key in _KEYS) and not has_one:
        arguments.deepspeed = deepspeed_config(*map(wanted.changes.get, _KEYS))
