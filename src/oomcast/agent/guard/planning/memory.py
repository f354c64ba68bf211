"""How much memory there is, and how much a pass will need, learnt as the job runs."""

from __future__ import annotations

import bisect
import gc
import math
from typing import Any

import torch

from oomcast.agent.guard.splitting.rows import Shape
from oomcast.agent.guard.techniques.levels import Level, MemoryTechniques
from oomcast.agent.observe import peaks

_PATIENCE = 25  # clean steps before a shape that failed is tried again; four times more each time
_MAX_SCALE = 2.5  # times the estimate: what a model with a wide MLP and fp32 norms may hold
_LEFT_OVER = 0.005  # of the limit
_LIMIT_AGE = 100  # steps for which the driver's figure of free memory is trusted


class MemoryGauge:
    """The GPU that holds the model's last weight, and so its logits. Nothing on a CPU."""

    def __init__(self, model: Any, cap: int | None) -> None:
        devices = [p.device for p in model.parameters() if p.device.type == "cuda"]
        devices = devices or ([torch.device("cuda")] if torch.cuda.is_initialized() else [])
        indices = [torch.cuda.current_device() if d.index is None else d.index for d in devices]
        self.devices: list[int] = sorted(set(indices))
        self._span = peaks.Span(indices[-1]) if indices else None
        self._cap = cap
        self.limit = math.inf
        self.refresh()

    def refresh(self, step: int = 0) -> None:
        if self._span and step % _LIMIT_AGE == 0:
            self.limit = peaks.limit(self._span.device, self._cap)

    def allocated(self) -> int:
        return peaks.allocated(self._span.device) if self._span else 0

    def release(self, expected: int) -> None:
        """After a failed pass. Collecting garbage takes a while, so only if some is left over."""
        if self._span:
            if self.allocated() > expected + _LEFT_OVER * self.limit or len(self.devices) > 1:
                gc.collect()
            torch.cuda.empty_cache()

    def room(self) -> float:
        return self.limit - self.allocated()

    def take(self) -> tuple[int, int]:
        """The most allocated since the last call, and what is allocated now."""
        return (self._span.take()[0], self._span.now[0]) if self._span else (0, 0)


class MemoryModel:
    """Predicts the bytes that a pass needs at each level, from earlier passes and failures."""

    def __init__(self, techniques: MemoryTechniques) -> None:
        self._techniques = techniques
        self._points: dict[Level, dict[int, tuple[float, float]]] = {}
        self._curves: dict[Level, list[tuple[float, float]]] = {}
        self._ceilings: dict[Level, float] = {}  # sizes that failed
        self._targets: dict[Level, float] = {}  # what parts are kept under since
        self._patience, self._clean = _PATIENCE / 4, 0

    def measured(self, level: Level) -> bool:
        return level in self._points

    def risky(self, level: Level, shape: Shape) -> bool:
        """Near a size that failed. That is a reason to divide a batch, but not to slow it down."""
        return self._techniques.size(level, shape) >= self._targets.get(level, math.inf)

    def need(self, level: Level, shape: Shape, cautious: bool = False) -> float:
        """`cautious` is for a pass that cannot be redone, where a guess must err high."""
        size = self._techniques.size(level, shape)
        if size >= self._ceilings.get(level, math.inf):
            return math.inf
        if level in self._curves:
            return _interpolate(self._curves[level], size)
        # Borrow the scale of the nearest stronger level, which shares most of this one's tensors.
        for other in sorted(self._curves, key=lambda known: (known < level, known)):
            if other.chunked == level.chunked:
                largest, held = self._curves[other][-1]
                scale = min(held / largest, _MAX_SCALE)
                return size * (max(1.25 * scale, 1.5) if cautious else scale)
        return size * (_MAX_SCALE if cautious else 1.0)

    def observe(self, level: Level, shape: Shape, held: float) -> None:
        size = self._techniques.size(level, shape)
        points = self._points.setdefault(level, {})
        bucket = round(4 * math.log2(size))
        known_size, known = points.get(bucket, (1.0, 0.0))
        if held / size > known / known_size:
            points[bucket] = (size, held)
            self._curves[level] = sorted(points.values())

    def failed(self, level: Level, shape: Shape) -> None:
        """What fails at one level fails at the weaker ones too."""
        share = 0.8 if self.measured(level) else 0.55
        for weaker in self._techniques.ladder:
            if weaker <= level:
                size = self._techniques.size(weaker, shape)
                self._ceilings[weaker] = min(0.95 * size, self._ceilings.get(weaker, math.inf))
                self._targets[weaker] = min(share * size, self._targets.get(weaker, math.inf))
        if self._clean or self._patience < _PATIENCE:
            self._patience *= 4
        self._clean = 0

    def step_ended(self) -> None:
        """Another process or a moment's fragmentation may have been the cause, so forget."""
        self._clean += 1
        if self._clean >= self._patience:
            self._ceilings.clear()
            self._targets.clear()


def _interpolate(points: list[tuple[float, float]], size: float) -> float:
    place = bisect.bisect_left(points, (size, 0.0))
    if place == len(points):
        (first, least), (last, most) = points[0], points[-1]
        slope = most / last
        if last > 2 * first and most > least:  # far enough apart to tell the fixed part
            slope = min(slope, 1.1 * (most - least) / (last - first))
        return most + slope * (size - last)
    (low, less), (high, more) = points[place - 1] if place else (0.0, 0.0), points[place]
    return less + (more - less) * (size - low) / (high - low)
