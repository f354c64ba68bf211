"""A batch seen as rows: their lengths and label counts, and any subset as a batch of its own."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Sequence
from typing import Any, Literal

import torch

from oomcast.agent.guard import nested
from oomcast.agent.guard.splitting.media import MEDIA_KEYS, media_bounds

IGNORED = -100
Side = Literal["left", "right"]  # of a row, where its padding may be
SIDES: frozenset[Side] = frozenset({"left", "right"})
_MASK = "attention_mask"
_SCALARS = (type(None), bool, int, float, str)
Shape = tuple[int, int]  # rows, and tokens in each


class BatchRows:
    """`shape` costs nothing. The rest reads values, and so waits for the GPU."""

    def __init__(self, batch: Any, config: Any = None) -> None:
        self.batch, self._config = batch, config
        self.leaves = nested.leaves(batch)
        columns = [(n, v) for n, v in self.leaves if torch.is_tensor(v) and v.dim()]
        self._sequences = [v for n, v in columns if n.endswith(("input_ids", "inputs_embeds"))]
        if not self._sequences:
            self._sequences = [v for _, v in columns if v.dim() == 2 and v.dtype == torch.long][:1]
        leading = self._sequences or [value for _, value in columns]
        self.count = len(leading[0]) if leading else 1
        self.is_text = bool(self._sequences) and all(v.dim() > 1 for v in self._sequences)
        if self.is_text:
            width = sum(value.shape[1] for value in self._sequences)
        else:
            width = max((math.prod(value.shape[1:]) for _, value in columns), default=1)
        self.shape: Shape = (self.count, width)

    @functools.cached_property
    def media(self) -> dict[str, list[int]] | None:
        return media_bounds(dict(self.leaves), self._config)

    @functools.cached_property
    def separable(self) -> bool:
        """Whether every value is known to belong to certain rows, or to all."""
        return self.media is not None and all(self._owned(*leaf) for leaf in self.leaves)

    @property
    def has_media(self) -> bool:
        return any(name in MEDIA_KEYS for name, _ in self.leaves)

    @property
    def labelled(self) -> bool:
        """Whether there is one table of classes to predict."""
        labels = [value for name, value in self.leaves if name == "labels"]
        classes = len(labels) == 1 and getattr(labels[0], "dtype", None) == torch.long
        return classes and labels[0].dim() in (1, 2)

    def _owned(self, name: str, value: Any) -> bool:
        if isinstance(value, _SCALARS) or (torch.is_tensor(value) and not value.dim()):
            return True
        if not torch.is_tensor(value) and not isinstance(value, list):
            return False
        if self.media and name in self.media:
            return len(value) == self.media[name][-1]
        return bool(len(value) == self.count or _rows_second(name, value, self.count))

    def units(self, paired: bool) -> list[list[int]]:
        """Rows that stay together. Preference trainers put the chosen half before the rejected."""
        half = self.count // 2
        return [[i, i + half] for i in range(half)] if paired else [[i] for i in range(self.count)]

    @functools.cached_property
    def _spans(self) -> dict[int, tuple[list[int], list[int], list[int]]]:
        """By the place of each mask: the leaves that it covers, and each row's start and end."""
        masks = [i for i, (n, v) in enumerate(self.leaves) if n.endswith(_MASK) and _is_table(v)]
        covered: dict[int, list[int]] = {mask: [] for mask in masks}
        for index, (name, value) in enumerate(self.leaves):
            if name == "labels" and getattr(self._config, "is_encoder_decoder", False):
                continue  # the decoder's, even when they happen to be as long as the input
            owners = [mask for mask in masks if _covers(*self.leaves[mask], name, value)]
            if owners:  # the longest prefix wins, and then the nearest mask
                best = max(owners, key=lambda m: (len(self.leaves[m][0]), -abs(m - index)))
                covered[best].append(index)
        if len({self.leaves[mask][0] for mask in masks}) < len(masks):
            return {}  # several towers whose keys do not say which mask is whose
        return {mask: (inside, *self._extent(mask, inside)) for mask, inside in covered.items()}

    def _extent(self, mask: int, inside: list[int]) -> tuple[list[int], list[int]]:
        used = self.leaves[mask][1] != 0
        for name, value in (self.leaves[index] for index in inside):
            if name.endswith("labels") and value.dim() == 2:
                used = used | (value != IGNORED).to(used.device)
        marks = used.to(torch.uint8)
        starts, ends = marks.argmax(1).tolist(), marks.flip(1).argmax(1).tolist()
        return starts, [used.shape[1] - end for end in ends]

    @functools.cached_property
    def padded_sides(self) -> frozenset[str]:
        sides = set()
        for mask, (_, starts, ends) in self._spans.items():
            sides |= {"left"} if max(starts) > 0 else set()
            sides |= {"right"} if min(ends) < self.leaves[mask][1].shape[1] else set()
        return frozenset(sides)

    def _window(self, mask: int, rows: Sequence[int], trim: Collection[str], slack: int) -> slice:
        _, starts, ends = self._spans[mask]
        width = self.leaves[mask][1].shape[1]
        # One pad stays on the left, for the first token's label is predicted from there.
        start = min(starts[row] for row in rows) - 1 - slack if "left" in trim else 0
        end = max(ends[row] for row in rows) + slack if "right" in trim else width
        return slice(max(start, 0), min(end, width))

    def length(self, rows: Sequence[int], trim: Collection[str] = SIDES) -> int:
        windows = [self._window(mask, rows, trim, 0) for mask in self._spans if trim]
        return sum(window.stop - window.start for window in windows) or self.shape[1]

    def take(self, rows: Sequence[int], trim: Collection[str] = (), slack: int = 0) -> Any:
        """A batch of these rows, less all but `slack` columns of padding on the sides named."""
        windows = {
            index: self._window(mask, rows, trim, slack)
            for mask, (inside, _, _) in (self._spans.items() if trim else ())
            for index in inside
        }
        values = [self._select(*leaf, rows, windows.get(i)) for i, leaf in enumerate(self.leaves)]
        return nested.rebuild(self.batch, values)

    def _select(self, name: str, value: Any, rows: Sequence[int], window: slice | None) -> Any:
        if self.media and (bounds := self.media.get(name)):
            pieces = [value[bounds[row] : bounds[row + 1]] for row in rows]
            if not any(len(piece) for piece in pieces):
                return nested.DROP
            return torch.cat(pieces) if torch.is_tensor(value) else [x for p in pieces for x in p]
        if isinstance(value, list):
            return [value[row] for row in rows]
        if not torch.is_tensor(value) or not value.dim():
            return value
        columns = () if window is None else (window,)
        before = (slice(None),) if _rows_second(name, value, self.count) else ()
        return value[(*before, list(rows), *columns)].contiguous()

    @functools.cached_property
    def counts(self) -> dict[str, list[int]]:
        """For each thing that a loss might average over, how many each row has."""
        counts = {"rows": [1] * self.count}
        for name, value in self.leaves:
            if not torch.is_tensor(value) or value.dim() not in (1, 2) or len(value) != self.count:
                continue
            if name.endswith(("labels", "mask")):
                marks = (value != (0 if name.endswith("mask") else IGNORED)).view(self.count, -1)
                counts[name] = marks.sum(1).tolist()
                if value.dim() == 2:
                    counts[f"{name}[1:]"] = marks[:, 1:].sum(1).tolist()
        return counts

    @functools.cached_property
    def traits(self) -> dict[str, list[Any]]:
        """Each way in which the rows differ, with every row's value."""
        traits: dict[str, list[Any]] = dict(self.counts)
        for name, value in self.leaves:
            if self.media and (bounds := self.media.get(name)):
                traits[name] = [bounds[row + 1] > bounds[row] for row in range(self.count)]
            elif torch.is_tensor(value) and value.numel() == self.count and value.dim():
                traits[f"{name}="] = value.flatten().tolist()
            elif isinstance(value, list) and all(isinstance(item, _SCALARS) for item in value):
                traits[f"{name}="] = value
        return {name: values for name, values in traits.items() if len(set(values)) > 1}


def _is_table(value: Any) -> bool:
    return bool(torch.is_tensor(value) and value.dim() == 2)


def _rows_second(name: str, value: Any, count: int) -> bool:
    """Multimodal rotary positions are [axes, rows, tokens]."""
    return name == "position_ids" and getattr(value, "ndim", 0) == 3 and value.shape[1] == count


def _covers(mask_name: str, mask: Any, name: str, value: Any) -> bool:
    if not torch.is_tensor(value) or name in MEDIA_KEYS:
        return False
    if not name.startswith(mask_name.removesuffix(_MASK)) or name.startswith("decoder_") > (
        mask_name.startswith("decoder_")
    ):
        return False
    shape = value.shape[1:] if _rows_second(name, value, len(mask)) else value.shape
    return bool(shape == mask.shape or (name.endswith("embeds") and shape[:2] == mask.shape))
