"""Tensors inside batches and inside what models return."""

from __future__ import annotations

import collections
import dataclasses
import enum
from collections.abc import Callable, Mapping
from typing import Any

import torch

from oomcast.agent.observe.batches import BatchInfo, describe
from oomcast.agent.virtual_gpu.tensor import storage_info

PLAIN = (str, bytes, int, float, type(None), enum.Enum, type, torch.dtype, torch.device, torch.Size)


class OpaqueError(TypeError):
    """An object that cannot be rebuilt, and that might hold tensors."""


def rebuild(
    value: Any, change: Callable[[Any], Any], leaf: Any = torch.Tensor, strict: bool = False
) -> Any:
    """A copy of the containers, with each leaf changed. A leaf that is there twice stays one."""
    return _Rebuilder(change, leaf, strict).visit(value)


class _Rebuilder:
    def __init__(self, change: Callable[[Any], Any], leaf: Any, strict: bool) -> None:
        self._change, self._leaf, self._strict = change, leaf, strict
        self._seen: dict[int, Any] = {}

    def visit(self, value: Any) -> Any:
        if isinstance(value, PLAIN):
            return value
        if id(value) not in self._seen:
            self._seen[id(value)] = value  # in case it contains itself
            is_leaf = isinstance(value, self._leaf)
            self._seen[id(value)] = self._change(value) if is_leaf else self._copy(value)
        return self._seen[id(value)]

    def _copy(self, value: Any) -> Any:
        kind: Any = type(value)
        if kind in (list, tuple):
            return kind([self.visit(item) for item in value])
        if isinstance(value, tuple) and hasattr(kind, "_fields"):
            return kind(*map(self.visit, value))
        if not isinstance(value, dict) and not (_is_record(value) and hasattr(value, "__dict__")):
            if self._strict:
                raise OpaqueError(kind.__name__)
            return value
        copy = kind.__new__(kind)
        if isinstance(value, dict):
            base: Any = (
                collections.OrderedDict if isinstance(value, collections.OrderedDict) else dict
            )
            for key, item in base.items(value):
                base.__setitem__(copy, key, self.visit(item))
        for name, item in getattr(value, "__dict__", {}).items():
            vars(copy)[name] = self.visit(item)
        return copy


def _is_record(value: Any) -> bool:
    return (
        isinstance(value, Mapping)
        or dataclasses.is_dataclass(value)
        or type(value).__module__ == "transformers.cache_utils"
    )


def tensors_of(value: Any) -> list[Any]:
    found: list[Any] = []
    rebuild(value, found.append)
    return found


def describe_on_gpu(value: Any) -> BatchInfo:
    """Masks and labels on a virtual GPU still have their values. Call this aside from the job."""

    def readable(tensor: Any) -> Any:
        known = (
            tensor.dim() == 2
            and not tensor.is_floating_point()
            and not storage_info.is_fake(tensor)
        )
        info = storage_info.info_of(tensor)
        return tensor.cpu() if known and info and info.trust == storage_info.KNOWN else tensor

    return describe(rebuild(value, readable))
