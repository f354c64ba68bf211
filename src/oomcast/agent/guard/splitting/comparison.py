"""Checks, on a few uneven rows, that parts give the loss and gradients of the whole."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from oomcast.agent.guard import nested, torch_private
from oomcast.agent.guard.splitting.known_losses import SUM
from oomcast.agent.guard.splitting.rows import IGNORED, SIDES, BatchRows
from oomcast.agent.guard.state import UnsuitableError

_MAX_UNITS = 5
_SLACK = 4  # columns of padding that the sample keeps, so that reading them shows
_QUIET = 0.01  # a gradient this far below the largest is mostly rounding, as a key bias's is
FP32_TOLERANCE, HALF_TOLERANCE = 1e-4, 5e-2


@dataclass
class GradientSketch:
    """A loss, and a linear image of each gradient that is small enough to keep several of."""

    loss: float
    gradients: list[Any]  # on the host

    @classmethod
    def of(cls, loss: float, gradients: Sequence[Any]) -> GradientSketch:
        return cls(loss, [_project(gradient) for gradient in gradients])

    @classmethod
    def combined(cls, parts: Sequence[GradientSketch], weights: Sequence[float]) -> GradientSketch:
        used = [(part, weight) for part, weight in zip(parts, weights, strict=True) if weight]
        gradients = [
            sum(weight * part.gradients[index] for part, weight in used) + torch.zeros(())
            for index in range(len(parts[0].gradients))
        ]
        return cls(sum(weight * part.loss for part, weight in used), gradients)

    @property
    def is_conclusive(self) -> bool:
        norms = [float(gradient.norm()) for gradient in self.gradients]
        return math.isfinite(self.loss + sum(norms)) and any(norms)

    def error(self, other: GradientSketch) -> float:
        """The worst relative error of the loss, or of any one gradient."""
        norms = [float(gradient.norm()) for gradient in self.gradients]
        floor = _QUIET * max(norms)
        errors = [abs(self.loss - other.loss) / max(abs(self.loss), 1e-3)] + [
            float((mine - theirs).norm()) / max(norm, floor)
            for mine, theirs, norm in zip(self.gradients, other.gradients, norms, strict=True)
        ]
        return max(errors) if math.isfinite(sum(errors)) else math.inf


def _project(gradient: Any) -> Any:
    if gradient is None:
        return torch.zeros(())
    gradient = gradient.to_dense()
    if gradient.dim() > 1:
        matrix = gradient.flatten(1)
        generator = torch.Generator().manual_seed(0)
        directions = torch.randn(matrix.shape[1], 4, generator=generator) / matrix.shape[1] ** 0.5
        gradient = matrix @ directions.to(matrix.device, matrix.dtype)
    return gradient.cpu().float()


Measure = Callable[[Any], GradientSketch]


def sample(rows: BatchRows, paired: bool, config: Any, least: int = 3) -> BatchRows:
    """A few short rows that differ in every way in which the batch's rows do."""
    units = sorted(rows.units(paired), key=rows.length)
    chosen = units[:1]
    for values in rows.traits.values():
        if len({values[row] for unit in chosen for row in unit}) == 1:
            other = (u for u in units if any(values[row] != values[chosen[0][0]] for row in u))
            chosen.append(next(other))
    chosen += [unit for unit in units if unit not in chosen][: max(0, least - len(chosen))]
    indices = [row for side in zip(*chosen[:_MAX_UNITS], strict=True) for row in side]
    batch = rows.take(indices, SIDES, _SLACK)
    return BatchRows(
        nested.rebuild(batch, [_thinned(*leaf) for leaf in nested.leaves(batch)]), config
    )


def _thinned(name: str, value: Any) -> Any:
    """Leaves the first row few labels, so that a wrong weighting is far from the right one."""
    if name.endswith("labels") and torch.is_tensor(value) and value.dim() == 2:
        if value.dtype != torch.long or not (value == IGNORED).any():
            return value  # not known to be read with an ignored index
        valid = value[0] != IGNORED
        value[0].masked_fill_(valid.cumsum(0) > valid.sum() // 3 + 2, IGNORED)
    return value


def weights(rows: BatchRows, parts: Sequence[Sequence[int]], weighting: str) -> list[float]:
    """Each part's share of what the loss averages over."""
    if weighting == SUM:
        return [1.0] * len(parts)
    counts = rows.counts[weighting]
    counts = counts if any(counts) else rows.counts["rows"]
    return [sum(counts[row] for row in part) / sum(counts) for part in parts]


def weighting_errors(
    rows: BatchRows,
    paired: bool,
    whole: GradientSketch,
    measure: Measure,
    trim: frozenset[str] = frozenset(),
) -> dict[str, float]:
    """For each way to weight two parts of the sample, how far their sum is from the whole."""
    units = rows.units(paired)
    groups = units[:1], units[1:]
    parts = [[row for side in zip(*group, strict=True) for row in side] for group in groups]
    sketches = [measure(rows.take(part, trim)) for part in parts]
    return {
        name: whole.error(GradientSketch.combined(sketches, weights(rows, parts, name)))
        for name in (SUM, *rows.counts)
    }


class ToleranceMode(TorchFunctionMode):
    """Watches a check's passes for their precision, and for what a few rows cannot show."""

    def __init__(self) -> None:
        super().__init__()
        self.tolerance = FP32_TOLERANCE

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (functional.cross_entropy, functional.nll_loss):
            _vet_loss(inspect.signature(func).bind(*args, **kwargs).arguments)
        result = func(*args, **kwargs)
        half = torch.is_tensor(result) and result.dtype in (torch.float16, torch.bfloat16)
        if half or (func is functional.linear and _is_rough(result)):
            self.tolerance = HALF_TOLERANCE
        return result


def _is_rough(product: Any) -> bool:
    """TF32 keeps as few bits of each factor as fp16 does."""
    return bool(product.is_cuda and torch_private.uses_tf32())


def _vet_loss(call: dict[str, Any]) -> None:
    # A mean weighted by class divides by a sum over the rows, which a sample may not show.
    if call.get("weight") is not None and call.get("reduction", "mean") == "mean":
        raise UnsuitableError("split")
    # On a GPU a class out of range is an assert that ends the process, and not an exception.
    scores, target = call["input"], call["target"]
    if not target.is_floating_point():
        classes = scores.shape[1 if scores.dim() > 1 else 0]
        wrong = (target < 0) | (target >= classes)
        if (wrong & (target != call.get("ignore_index", IGNORED))).any():
            raise UnsuitableError("split")
