"""Takes batches and model outputs apart, and puts them together again in their own types."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

DROP = object()  # in place of a value, removes its key


def leaves(value: Any, name: str = "") -> list[tuple[str, Any]]:
    """Each value under the key nearest to it. A list under a key is one value: a column."""
    if isinstance(value, Mapping):
        return [leaf for key, item in value.items() for leaf in leaves(item, str(key))]
    if _is_group(value, name):
        return [leaf for item in value for leaf in leaves(item, name)]
    return [(name, value)]


def rebuild(like: Any, values: Iterable[Any]) -> Any:
    """A new container shaped as `like`, with `values` in the order of `leaves`."""
    return _rebuild(like, iter(values), "")


def tensors(value: Any) -> list[Any]:
    return [leaf for _, leaf in leaves(value) if torch.is_tensor(leaf)]


def size_in_bytes(value: Any) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors(value))


def _is_group(value: Any, name: str) -> bool:
    return isinstance(value, tuple) or (isinstance(value, list) and not name)


def _rebuild(like: Any, values: Iterator[Any], name: str) -> Any:
    if isinstance(like, Mapping):
        built: Any = copy.copy(like)
        for key, item in like.items():
            if (value := _rebuild(item, values, str(key))) is DROP:
                del built[key]
            else:
                built[key] = value
        return built
    if _is_group(like, name):
        items = [_rebuild(item, values, name) for item in like]
        return type(like)(*items) if hasattr(like, "_fields") else type(like)(items)
    return next(values)
