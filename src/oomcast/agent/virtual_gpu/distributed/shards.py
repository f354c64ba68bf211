"""Lets rank 0 save a sharded checkpoint, though the ranks with the other shards are not there."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from oomcast.agent import patching

if TYPE_CHECKING:
    from torch.distributed.checkpoint import SavePlan

T = TypeVar("T")


def install() -> None:
    patching.when_imported("torch.distributed.fsdp.fully_sharded_data_parallel")(_patch_saving)
    patching.when_imported("torch.distributed.checkpoint.default_planner")(_patch_planner)


def _patch_planner(planner: ModuleType) -> None:
    @patching.wrap(planner, "_validate_global_plan")
    def validate(original: Callable[..., object], *args: object) -> list[str] | bool:
        """Pass the check that the shards add up. Releases answer with a list or with a bool."""
        return [] if isinstance(original(*args), list) else True

    @patching.wrap(planner, "dedup_save_plans", optional=True)
    def share_out(_: object, plans: list[SavePlan], *__: object, **___: object) -> list[SavePlan]:
        """Have rank 0 save all its shards. PyTorch would divide equal plans among the ranks."""
        return [plans[0], *(dataclasses.replace(plan, items=[]) for plan in plans[1:])]


def _patch_saving(fsdp: ModuleType) -> None:
    @patching.wrap(fsdp, "_optim_state_dict")
    def gather(original: Callable[..., T], **options: Any) -> T:
        if options.get("use_orig_params"):
            options["optim_state_dict"] = _completed(options["optim_state_dict"], options["optim"])
        return original(**options)


def _completed(saved: dict[str, Any], optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """Add empty optimizer state for the weights that FSDP 1 keeps wholly on other ranks."""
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
