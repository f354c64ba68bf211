"""Hurries through a long generation: its first and last tokens are executed, and the rest not.

Decoding needs most at its last token, so the cache is grown to its true size just before that.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from oomcast.agent.virtual_gpu.tensor import storage_info

EXECUTED = 3  # tokens at either end
WORTHWHILE = 32  # tokens
Sizes = dict[tuple[int, Any], tuple[int, ...]]


class DecodingShortcut:
    """One call of `generate`."""

    def __init__(self) -> None:
        self.left = 0  # tokens until the length limit
        self.hurried = False
        self._sizes: list[Sizes] = []  # of the cache, after each executed token
        self._skipped = 0
        self._last: Any = None  # the kind of output, its logits' layout and GPU, and the rest

    def forward(self, original: Any, model: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        cache = kwargs.get("past_key_values")
        if not _is_cache(cache):
            return original(model, *args, **kwargs)
        ready = len(self._sizes) >= EXECUTED and self._last and self._last[3] is cache
        if ready and self.left > (EXECUTED if self._skipped else WORTHWHILE):
            self._skipped, self.hurried = self._skipped + 1, True
            kind, layout, gpu, _, rest = self._last
            return kind(logits=storage_info.make(layout, gpu, "imitation"), **rest)
        if self._skipped:
            _grow(cache, self._sizes[-2], self._sizes[-1], self._skipped)
            self._skipped = 0
        output = original(model, *args, **kwargs)
        self._sizes = [*self._sizes[1 - EXECUTED :], _measure(cache)]
        self._last = _outline(output, cache)
        return output


def _outline(output: Any, cache: Any) -> Any:
    if not isinstance(output, dict) or "logits" not in output:
        return None
    rest = {name: value for name, value in output.items() if name != "logits"}
    if any(isinstance(value, tuple) for value in rest.values()):  # states that the caller keeps
        return None
    logits = output["logits"]
    layout = storage_info.Layout.dense(logits.shape, logits.dtype)
    return type(output), layout, storage_info.gpu_of(logits), cache, rest


def _is_cache(value: Any) -> bool:
    return any(kind.__module__ == "transformers.cache_utils" for kind in type(value).__mro__)


def _places(value: Any) -> Iterator[tuple[Any, Any]]:
    """The container and key of each tensor and each counter."""
    container = value if isinstance(value, list) else vars(value)
    for key in range(len(container)) if isinstance(container, list) else list(container):
        if isinstance(container[key], list) or _is_cache(container[key]):
            yield from _places(container[key])
        elif isinstance(container[key], torch.Tensor) or type(container[key]) is int:
            yield container, key


def _measure(cache: Any) -> Sizes:
    return {
        (id(container), key): tuple(getattr(container[key], "shape", [container[key]]))
        for container, key in _places(cache)
    }


def _grow(cache: Any, before: Sizes, after: Sizes, tokens: int) -> None:
    for container, key in _places(cache):
        earlier, now = before.get((id(container), key)), after.get((id(container), key))
        if earlier is None or now is None or earlier == now:
            continue
        sizes = [size + tokens * (size - was) for was, size in zip(earlier, now, strict=True)]
        if isinstance(container[key], torch.Tensor):
            if window := isinstance(container, dict) and container.get("sliding_window"):
                sizes[-2] = min(sizes[-2], window - 1)
            layout = storage_info.Layout.dense(sizes, container[key].dtype)
            container[key] = storage_info.make(layout, storage_info.gpu_of(container[key]), "cat")
        else:
            container[key] = sizes[0]
