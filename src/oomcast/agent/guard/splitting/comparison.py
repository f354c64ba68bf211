"""Checks, on a few uneven rows, that a split batch gives the whole one's loss and gradients."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from oomcast.agent.guard import nested, torch_private
from oomcast.agent.guard.splitting.known_losses import SUM
from oomcast.agent.guard.splitting.rows import IGNORED, SIDES, BatchRows, Side, rows_of
from oomcast.agent.guard.state import UnsuitableError

if TYPE_CHECKING:
    from transformers import PretrainedConfig

# The size of a sample, in rows, or in pairs of rows.
_MIN_UNITS = 3
_MAX_UNITS = 5
_KEPT_PADDING = 4  # The sample keeps so many columns, so that a model that reads them shows it.
# A gradient below this share of the largest is mostly rounding error, as a key bias's is.
_NOISE_FLOOR = 0.01
FP32_TOLERANCE = 1e-4
HALF_TOLERANCE = 5e-2


@dataclass
class GradientSketch:
    """A loss, and a random projection of each gradient, small enough to keep several of."""

    loss: float
    gradients: list[torch.Tensor]  # on the host

    @classmethod
    def of(cls, loss: float, gradients: Sequence[torch.Tensor | None]) -> GradientSketch:
        return cls(loss, [_project(gradient) for gradient in gradients])

    @classmethod
    def combined(cls, parts: Sequence[GradientSketch], weights: Sequence[float]) -> GradientSketch:
        """The weighted sum. The projection is linear, so it is the sketch of the summed passes."""
        used = [(part, weight) for part, weight in zip(parts, weights, strict=True) if weight]
        gradients = [
            sum(weight * part.gradients[index] for part, weight in used) + torch.zeros(())
            for index in range(len(parts[0].gradients))
        ]
        return cls(sum(weight * part.loss for part, weight in used), gradients)

    @property
    def is_conclusive(self) -> bool:
        """Whether a comparison with it means anything: all is finite, and not all is zero."""
        norms = [float(gradient.norm()) for gradient in self.gradients]
        return math.isfinite(self.loss + sum(norms)) and any(norms)

    def error(self, other: GradientSketch) -> float:
        """The worst relative error of the loss, or of any one gradient."""
        norms = [float(gradient.norm()) for gradient in self.gradients]
        floor = _NOISE_FLOOR * max(norms)
        errors = [abs(self.loss - other.loss) / max(abs(self.loss), 1e-3)] + [
            float((mine - theirs).norm()) / max(norm, floor)
            for mine, theirs, norm in zip(self.gradients, other.gradients, norms, strict=True)
        ]
        return max(errors) if math.isfinite(sum(errors)) else math.inf


def _project(gradient: torch.Tensor | None) -> torch.Tensor:
    """Project a gradient from [n, ...] to [n, 4], along the same random directions every time.

    A vector is returned whole.
    """
    if gradient is None:
        return torch.zeros(())
    gradient = gradient.to_dense()
    if gradient.dim() > 1:
        matrix = gradient.flatten(1)
        generator = torch.Generator().manual_seed(0)
        directions = torch.randn(matrix.shape[1], 4, generator=generator) / matrix.shape[1] ** 0.5
        gradient = matrix @ directions.to(matrix.device, matrix.dtype)
    return gradient.cpu().float()


Measure = Callable[[object], GradientSketch]  # It runs forward and backward on a batch.


def sample(rows: BatchRows, paired: bool, config: PretrainedConfig | None) -> BatchRows:
    """A few short rows that differ in every way in which the batch's rows do."""
    units = sorted(rows.units(paired), key=rows.length)
    chosen = units[:1]
    for values in rows.traits.values():
        if len({values[row] for unit in chosen for row in unit}) == 1:
            other = (u for u in units if any(values[row] != values[chosen[0][0]] for row in u))
            chosen.append(next(other))
    chosen += [unit for unit in units if unit not in chosen][: max(0, _MIN_UNITS - len(chosen))]
    batch = rows.take(rows_of(chosen[:_MAX_UNITS]), SIDES, _KEPT_PADDING)
    return BatchRows(
        nested.rebuild(batch, [_thinned(*leaf) for leaf in nested.leaves(batch)]), config
    )


def _thinned(name: str, value: object) -> object:
    """Leave the first row few labels, so that a wrong weighting is far from the right one."""
    if name.endswith("labels") and torch.is_tensor(value) and value.dim() == 2:
        if value.dtype != torch.long or not (value == IGNORED).any():
            return value  # The loss may not know of an ignored index.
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
    trim: Collection[Side] = (),
) -> dict[str, float]:
    """For each way to weight two parts of the sample, how far their sum is from the whole."""
    units = rows.units(paired)
    parts = [rows_of(units[:1]), rows_of(units[1:])]
    sketches = [measure(rows.take(part, trim)) for part in parts]
    return {
        name: whole.error(GradientSketch.combined(sketches, weights(rows, parts, name)))
        for name in (SUM, *rows.counts)
    }


class ToleranceMode(TorchFunctionMode):
    """Watches a check's passes, and sets `tolerance` by the lowest precision that they use.

    It also refuses a loss that a sample cannot vouch for, or that a sample would crash.
    """

    def __init__(self) -> None:
        super().__init__()
        self.tolerance = FP32_TOLERANCE

    def __torch_function__(
        self,
        func: Callable[..., torch.Tensor],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if func in (functional.cross_entropy, functional.nll_loss):
            _vet_loss(inspect.signature(func).bind(*args, **kwargs).arguments)
        result = func(*args, **kwargs)
        half = torch.is_tensor(result) and result.dtype in (torch.float16, torch.bfloat16)
        if half or (func is functional.linear and _used_tf32(result)):
            self.tolerance = HALF_TOLERANCE
        return result


def _used_tf32(product: torch.Tensor) -> bool:
    """Whether a matrix product ran in TF32, which keeps as few bits of each factor as fp16."""
    return bool(product.is_cuda and torch_private.uses_tf32())


def _vet_loss(call: Mapping[str, Any]) -> None:
    """Refuse splitting if these arguments of a cross-entropy make the check unsafe."""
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
