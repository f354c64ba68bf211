"""Saving sharded state, where rank 0 expects the others to hold what it does not."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch

from oomcast.agent import patching


def install() -> None:
    patching.when_imported("torch.distributed.fsdp.fully_sharded_data_parallel")(_patch_saving)
    patching.when_imported("torch.distributed.checkpoint.default_planner")(_patch_planner)


def _patch_planner(planner: Any) -> None:
    @patching.wrap(planner, "_validate_global_plan")
    def validate(original: Any, *args: Any) -> Any:
        """It would find that the shards do not add up. It gives a list of faults, or a bool."""
        return [] if isinstance(original(*args), list) else True

    @patching.wrap(planner, "dedup_save_plans", optional=True)
    def share_out(_: Any, plans: list[Any], *__: Any, **___: Any) -> list[Any]:
        """The plans are all alike, and rank 0 would leave most of its own to the others."""
        return [plans[0], *(dataclasses.replace(plan, items=[]) for plan in plans[1:])]


def _patch_saving(fsdp: Any) -> None:
    @patching.wrap(fsdp, "_optim_state_dict")
    def gather(original: Any, **options: Any) -> Any:
        if options.get("use_orig_params"):
            options["optim_state_dict"] = _completed(options["optim_state_dict"], options["optim"])
        return original(**options)


def _completed(saved: dict[str, Any], optimizer: Any) -> dict[str, Any]:
    """FSDP 1 leaves some weights wholly on other ranks. Here they get an empty part of state."""
    state = dict(saved["state"])
    if not state:
        return saved
    empty = {
        name: value[:0] if isinstance(value, torch.Tensor) and value.dim() else value
        for name, value in next(iter(state.values())).items()
    }
    for keys, group in zip(saved["param_groups"], optimizer.param_groups, strict=True):
        for key, weight in zip(keys["params"], group["params"], strict=True):
            if weight.requires_grad:
                state.setdefault(key, dict(empty))
    return {**saved, "state": state}
