"""Says which row of a batch each image or video belongs to."""

from __future__ import annotations

import itertools
from typing import Any

import torch

# For each kind: the config's names for its placeholder token, the keys of its pixels, the key of
# the grid that counts each item's patches, and the other keys that have an entry for each item.
_KINDS = (
    (
        ("image_token_id", "image_token_index"),
        ("pixel_values", "pixel_values_images"),
        "image_grid_thw",
        ("image_sizes", "pixel_attention_mask"),
    ),
    (
        ("video_token_id", "video_token_index"),
        ("pixel_values_videos",),
        "video_grid_thw",
        ("second_per_grid_ts", "image_sizes_videos"),
    ),
)
MEDIA_KEYS = frozenset(key for _, pixels, grid, rest in _KINDS for key in (*pixels, grid, *rest))


def media_bounds(columns: dict[str, Any], config: Any) -> dict[str, list[int]] | None:
    """For each key of media, where each row's entries start along its first dimension, and then
    where the last ends. Keys left out have one entry a row. None when it cannot be told."""
    ids, bounds = columns.get("input_ids"), {}
    for names, pixel_keys, grid_key, others in _KINDS:
        key = next((key for key in pixel_keys if torch.is_tensor(columns.get(key))), None)
        token = next((t for name in names if (t := getattr(config, name, None)) is not None), None)
        grid = columns.get(grid_key)
        if key is None or (grid is None and (token is None or ids is None)):
            continue
        if token is None or ids is None:
            return None
        pixels = columns[key]
        padded = key == "pixel_values" and pixels.dim() == 5 and "image_sizes" not in columns
        if padded:  # [rows, images, channels, height, width]
            continue
        patches = [1] * len(pixels) if grid is None else grid.prod(-1).tolist()
        edges = [0, *itertools.accumulate(patches)]
        items = _assign(ids == token, edges, by_runs=grid is None)
        if items is None or edges[-1] != len(pixels):
            return None
        bounds[key] = [edges[item] for item in items]
        bounds.update(
            {name: items for name in (grid_key, *others) if columns.get(name) is not None}
        )
    return bounds


def _assign(placeholders: Any, edges: list[int], by_runs: bool) -> list[int] | None:
    """The first item of each row: by one run of placeholders an item, or by their share of all."""
    if by_runs:
        starts = placeholders[:, 0] + (placeholders[:, 1:] & ~placeholders[:, :-1]).sum(1)
        runs = [0, *itertools.accumulate(starts.tolist())]
        if runs[-1] == len(edges) - 1:
            return runs
    tokens = [0, *itertools.accumulate(placeholders.sum(1).tolist())]
    places = {edge * tokens[-1]: item for item, edge in enumerate(edges)}
    items = [places.get(count * edges[-1], -1) for count in tokens]
    return items if tokens[-1] and -1 not in items else None
