"""Says which row of a batch each image or video belongs to."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

if TYPE_CHECKING:
    from transformers import PretrainedConfig


class _Modality(NamedTuple):
    """The names under which transformers' models take images, or videos."""

    token_names: tuple[str, ...]  # the config's attributes that may hold the placeholder token
    pixel_keys: tuple[str, ...]
    grid_key: str  # [items, 3]: each item's patches in time, height and width
    item_keys: tuple[str, ...]  # other fields that have an entry for each item


_MODALITIES = (
    _Modality(
        token_names=("image_token_id", "image_token_index"),
        pixel_keys=("pixel_values", "pixel_values_images"),
        grid_key="image_grid_thw",
        item_keys=("image_sizes", "pixel_attention_mask"),
    ),
    _Modality(
        token_names=("video_token_id", "video_token_index"),
        pixel_keys=("pixel_values_videos",),
        grid_key="video_grid_thw",
        item_keys=("second_per_grid_ts", "image_sizes_videos"),
    ),
)
MEDIA_KEYS = frozenset(
    key for kind in _MODALITIES for key in (*kind.pixel_keys, kind.grid_key, *kind.item_keys)
)


def media_bounds(
    fields: Mapping[str, Any], config: PretrainedConfig | None
) -> dict[str, list[int]] | None:
    """For each media field of a batch, which of its entries belong to each row.

    Row `i` owns `field[bounds[i] : bounds[i + 1]]`. A field that is left out has one entry for
    each row. The result is None if the owners cannot be told.
    """
    ids = fields.get("input_ids")
    bounds = {}
    for token_names, pixel_keys, grid_key, item_keys in _MODALITIES:
        key = next((key for key in pixel_keys if torch.is_tensor(fields.get(key))), None)
        tokens = (getattr(config, name, None) for name in token_names)
        token = next((token for token in tokens if token is not None), None)
        grid = fields.get(grid_key)
        if key is None or (grid is None and (token is None or ids is None)):
            continue
        if token is None or ids is None:
            return None
        pixels = fields[key]
        if key == "pixel_values" and pixels.dim() == 5 and "image_sizes" not in fields:
            continue  # It is padded, as [rows, images, channels, height, width].
        patches = [1] * len(pixels) if grid is None else grid.prod(-1).tolist()
        edges = [0, *itertools.accumulate(patches)]
        items = _first_items(ids == token, edges, by_runs=grid is None)
        if items is None or edges[-1] != len(pixels):
            return None
        bounds[key] = [edges[item] for item in items]
        for name in (grid_key, *item_keys):
            if fields.get(name) is not None:
                bounds[name] = items
    return bounds


def _first_items(placeholders: torch.Tensor, edges: list[int], by_runs: bool) -> list[int] | None:
    """The index of each row's first item, and then the number of items. None if it is unclear.

    `placeholders` is a [rows, tokens] mask, and `edges` are where each item's patches start. With
    `by_runs`, each run of placeholders is first taken for one item. Otherwise a row's share of
    the placeholders is its share of the patches.
    """
    if by_runs:
        starts = placeholders[:, 0] + (placeholders[:, 1:] & ~placeholders[:, :-1]).sum(1)
        runs = [0, *itertools.accumulate(starts.tolist())]
        if runs[-1] == len(edges) - 1:
            return runs
    tokens = [0, *itertools.accumulate(placeholders.sum(1).tolist())]
    places = {edge * tokens[-1]: item for item, edge in enumerate(edges)}
    items = [places.get(count * edges[-1], -1) for count in tokens]
    return items if tokens[-1] and -1 not in items else None
