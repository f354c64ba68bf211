"""The techniques that leave a batch whole, as a ladder from cheapest to strongest."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import torch

from oomcast.agent.guard import nested
from oomcast.agent.guard.session import GuardLog
from oomcast.agent.guard.splitting.rows import Shape
from oomcast.agent.guard.techniques import attention, chunked_loss, head, recompute
from oomcast.common.messages.text import text

# Bytes that a pass holds. These only rank shapes and levels against each other, and are the
# estimate until the first measurement.
_LAYER = 17  # values for each token and hidden unit (Korthikanti et al. 2022, arXiv:2205.05198)
_ADAPTER = 4  # for each input of a LoRA layer: its cast, or its dropout and mask
_LOGIT = 14  # half-precision logits, and their fp32 copy, log-softmax and gradient
_SCORE = 8  # attention scores in fp32, and two half-precision copies
_SMALLEST_TILE = 2**12


@dataclasses.dataclass(frozen=True, order=True)
class Level:
    chunked: bool = False
    fused: bool = False
    recompute: int = 0  # layers
    offload: bool = False

    @property
    def costly(self) -> bool:
        return bool(self.recompute or self.offload)

    @property
    def names(self) -> list[str]:
        return [name for name, used in vars(self).items() if used]


PLAIN = Level()


class MemoryTechniques:
    def __init__(self, model: Any, log: GuardLog, *, whole_weights: bool, training: bool) -> None:
        self._model, self._log, self._training = model, log, training
        self._refused: set[str] = set() if training else {"recompute", "offload"}
        self._all_layers = recompute.find_layers(model)
        heads = head.find_heads(model)
        self._vocabulary = max((layer.out_features for layer in heads), default=0)
        compiled = any("OptimizedModule" in type(m).__name__ for m in model.modules())
        self._heads = heads if whole_weights and not compiled else []
        self._layers = [m for m in map(recompute.recomputable, self._all_layers) if m is not None]
        unfused = attention.unfused_configs(model)
        self._configs = attention.swappable_configs(model) + unfused
        embeddings = [m for m in model.modules() if isinstance(m, torch.nn.Embedding)]
        self._hidden = max((m.embedding_dim for m in embeddings), default=0)
        eager = attention.eager_configs(model) + unfused
        self._scores = max((getattr(c, "num_attention_heads", 0) for c in eager), default=0)
        self._bytes = min((m.weight.element_size() for m in embeddings), default=2)
        adapters = [m for name, m in model.named_modules() if "lora_A" in name]
        widths = sum(m.in_features for m in adapters if isinstance(m, torch.nn.Linear))
        self._adapted = widths // max(1, len(self._all_layers))
        self.ladder = self._climb()

    def _climb(self) -> list[Level]:
        changes: list[dict[str, Any]] = [{"chunked": bool(self._heads)}]
        changes += [{"fused": bool(self._configs)}]
        changes += [{"recompute": math.ceil(len(self._layers) * n / 4)} for n in (1, 2, 3, 4)]
        ladder = [PLAIN]
        for change in [*changes, {"offload": True}]:
            level = dataclasses.replace(ladder[-1], **change)
            if level != ladder[-1] and not self._refused.intersection(change):
                ladder.append(level)
        return ladder

    def refuse(self, technique: str) -> None:
        self._refused.add(technique)
        self.ladder = self._climb()

    def size(self, level: Level, shape: Shape) -> float:
        """Roughly the bytes that a pass over `shape` holds at its peak."""
        rows, length = shape
        if not self._hidden:
            return max(1, rows * length) * (1 + len(self._layers) - level.recompute)
        layer = _LAYER * self._hidden * self._bytes + _ADAPTER * self._adapted
        layer += 0 if level.fused else _SCORE * self._scores * length
        count = len(self._all_layers)
        kept = len(self._layers) - level.recompute
        saved = kept * layer + (count - kept) * self._hidden * self._bytes
        held = saved if self._training and not level.offload else 0
        transient = max(layer, 0 if level.chunked else _LOGIT * self._vocabulary)
        return float(max(1, rows * length) * (held + transient))

    def output_size(self, shape: Shape) -> int:
        """A whole batch's last hidden states in fp32, as gathered, and their gradient."""
        return shape[0] * shape[1] * self._hidden * 4 * 2

    @contextlib.contextmanager
    def applied(self, level: Level, batch: Any, room: float, say: bool = True) -> Iterator[None]:
        """Covers forward and backward, since layers that are recomputed must run the same way."""
        used, families = level.names, []
        with contextlib.ExitStack() as stack:
            if level.chunked:
                tile = int(max(_SMALLEST_TILE, min(chunked_loss.TILE, room / 8 / _LOGIT)))
                families = stack.enter_context(head.lazy_heads(self._heads, tile, self._training))
            if level.fused and _starts_with_padding(batch):
                used.remove("fused")
            elif level.fused:
                stack.enter_context(attention.fused_attention(self._model, self._configs))
            if level.recompute:
                stack.enter_context(recompute.recomputing(self._layers[: level.recompute]))
            if level.offload:
                stack.enter_context(recompute.offloading())
            yield
        if level.chunked and all(family.made for family in families):
            used.remove("chunked")  # the job's loss is fused already, or it reads all logits
        values = {"step": self._log.step, "count": level.recompute, "of": len(self._all_layers)}
        for technique in used if say else ():
            self._log.used(technique, text(f"guard.{technique}", **values))


def _starts_with_padding(batch: Any) -> bool:
    """Such a position attends to nothing, and the two kernels fill it differently."""
    masks = [v for name, v in nested.leaves(batch) if name.endswith("attention_mask")]
    return any(torch.is_tensor(m) and (m.dim() != 2 or not m[:, 0].all()) for m in masks)
