"""Lets the chunked loss handle a Trainer's label smoothing.

transformers' `LabelSmoother` takes the log-softmax of all the logits, which would force lazy
logits to be computed whole. A cross-entropy with `label_smoothing` gives the same loss.
"""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch
from torch.nn import functional

from oomcast.agent import patching
from oomcast.agent.guard.techniques.logits import LazyLogits

if TYPE_CHECKING:
    from transformers.trainer_pt_utils import LabelSmoother


def install() -> None:
    @patching.when_imported("transformers.trainer")
    def _(module: ModuleType) -> None:
        patching.wrap(module.LabelSmoother, "__call__")(_smooth)


def _smooth(
    original: Callable[..., torch.Tensor],
    smoother: LabelSmoother,
    outputs: Any,
    labels: torch.Tensor,
    *args: Any,
    **kwargs: Any,
) -> torch.Tensor:
    logits = outputs["logits"] if isinstance(outputs, dict) else outputs[0]
    options = dict(zip(("shift_labels", "num_items_in_batch"), args, strict=False), **kwargs)
    shift, count = options.pop("shift_labels", False), options.pop("num_items_in_batch", None)
    lazy = isinstance(logits, LazyLogits) and not logits.made
    if not lazy or options or labels.shape != logits.shape[:-1]:
        return original(smoother, outputs, labels, *args, **kwargs)
    if shift:
        logits, labels = logits[..., :-1, :], labels[..., 1:]
    loss = functional.cross_entropy(
        logits.float().reshape(-1, logits.shape[-1]),
        labels.reshape(-1).to(logits.device),
        ignore_index=smoother.ignore_index,
        label_smoothing=smoother.epsilon,
        reduction="mean" if count is None else "sum",
    )
    if count is None:
        return loss
    return loss / (count.to(loss.device) if torch.is_tensor(count) else count)
