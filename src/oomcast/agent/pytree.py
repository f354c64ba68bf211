"""Walks and rebuilds the containers that hold tensors: batches, model outputs and checkpoints.

This is the one place that knows what a container is: a list, a tuple, a mapping, a dataclass or a
transformers KV cache. A copy has the type of its original, and no constructor runs to make it.
PyTorch's own pytree is private, and knows only the types that were registered with it.
"""

from __future__ import annotations

import collections
import dataclasses
import enum
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import torch

T = TypeVar("T")
PLAIN = (str, bytes, int, float, type(None), enum.Enum, type, torch.dtype, torch.device, torch.Size)
_NO_CONTAINERS = (torch.Tensor, *PLAIN)
DROP = object()  # Given to `replace_leaves` in place of a value, it removes that value's key.


class Index(int):
    """A position in a list or a tuple, which a path must tell from a mapping's integer key."""


class _Attribute(str):
    """The name of an attribute, which a copy must tell from a mapping's key."""


Path = tuple[Hashable, ...]  # The keys, attribute names and indices that lead to a value.
IsLeaf = Callable[[Path, Any], bool]


class Leaf(NamedTuple):
    """A value inside nested containers, and the way to it."""

    path: Path
    value: Any

    @property
    def name(self) -> str:
        """The nearest key or attribute above the value, or "" if there are only indices."""
        return next((str(key) for key in reversed(self.path) if not isinstance(key, Index)), "")


class OpaqueError(TypeError):
    """An object is no container that we know, and might hold tensors."""


def leaves(tree: object, is_leaf: IsLeaf = lambda path, value: False) -> Iterator[Leaf]:
    """Every value that is no container, in order. `is_leaf` stops the walk at a container."""
    return _leaves(tree, is_leaf, (), ())


def replace_leaves(tree: T, values: Iterable[object], is_leaf: IsLeaf) -> T:
    """A copy of the containers that holds `values`, which are in the order of `leaves`."""
    result: T = _replace(tree, iter(values), is_leaf, (), ())
    return result


def map_tensors(
    tree: T, change: Callable[[Any], object], kind: type = torch.Tensor, strict: bool = False
) -> T:
    """A copy of the containers, with `change` applied to each value of that `kind`.

    A value that appears twice is changed once, so aliases stay aliases. With `strict`, an object
    that might hide tensors raises `OpaqueError`.
    """
    result: T = _map(tree, change, kind, strict, {})
    return result


def tensors(tree: object) -> list[torch.Tensor]:
    """Each tensor in the containers, once."""
    found = {id(leaf.value): leaf.value for leaf in leaves(tree)}
    return [value for value in found.values() if isinstance(value, torch.Tensor)]


def is_cache(value: object) -> bool:
    """Whether this is one of transformers' KV caches, or a layer of one."""
    return type(value).__module__ == "transformers.cache_utils"


# These three recurse at module level. A recursive closure is a reference cycle, which would keep
# the tensors alive until the garbage collector ran, and so change the job's peak memory.
def _leaves(value: Any, is_leaf: IsLeaf, path: Path, above: tuple[int, ...]) -> Iterator[Leaf]:
    children = None if id(value) in above or is_leaf(path, value) else _children(value)
    if children is None:
        yield Leaf(path, value)
        return
    for key, child in children:
        if type(child) is torch.Tensor:
            yield Leaf((*path, key), child)
        else:
            yield from _leaves(child, is_leaf, (*path, key), (*above, id(value)))


def _replace(
    value: Any, values: Iterator[object], is_leaf: IsLeaf, path: Path, above: tuple[int, ...]
) -> Any:
    children = None if id(value) in above or is_leaf(path, value) else _children(value)
    if children is None:
        return next(values)
    above = (*above, id(value))
    replaced = [(k, _replace(child, values, is_leaf, (*path, k), above)) for k, child in children]
    # An attribute cannot be removed, so a dropped one becomes None.
    kept = [(k, child) for k, child in replaced if child is not DROP or isinstance(k, _Attribute)]
    return _copy_with(value, [(key, None if child is DROP else child) for key, child in kept])


def _map(
    value: Any, change: Callable[[Any], object], kind: type, strict: bool, done: dict[int, Any]
) -> Any:
    if isinstance(value, PLAIN):
        return value
    if id(value) not in done:
        done[id(value)] = value  # in case it contains itself
        if isinstance(value, kind):
            done[id(value)] = change(value)
        elif (children := _children(value)) is not None:
            mapped = [(key, _map(child, change, kind, strict, done)) for key, child in children]
            done[id(value)] = _copy_with(value, mapped)
        elif strict:
            raise OpaqueError(type(value).__name__)
    return done[id(value)]


def _children(value: Any) -> list[tuple[Hashable, Any]] | None:
    """What a container holds, by key. None means that the value is no container."""
    if type(value) is dict:
        return list(value.items())
    if isinstance(value, _NO_CONTAINERS):
        return None
    if isinstance(value, (list, tuple)):
        return [(Index(index), item) for index, item in enumerate(value)]
    if isinstance(value, collections.UserDict):
        return list(value.data.items())
    attributes = [(_Attribute(name), item) for name, item in getattr(value, "__dict__", {}).items()]
    if isinstance(value, dict):  # a ModelOutput repeats its items as attributes, and may have more
        extra = [
            (name, item)
            for name, item in attributes
            if not isinstance(item, PLAIN) and dict.get(value, name) is not item
        ]
        return [*_dict_type(value).items(value), *extra]
    if isinstance(value, Mapping) or dataclasses.is_dataclass(value) or is_cache(value):
        return list(attributes) if hasattr(value, "__dict__") else None
    return None


def _copy_with(like: Any, children: list[tuple[Hashable, Any]]) -> Any:
    """A container of the same type as `like`, that holds these children in place of its own."""
    kind: Any = type(like)
    if kind is dict:
        return dict(children)
    items = {k: item for k, item in children if not isinstance(k, _Attribute)}
    attributes = dict(getattr(like, "__dict__", {}))
    if isinstance(like, tuple):
        is_native = hasattr(kind, "n_fields")  # such as torch.return_types.max
        copy = kind(items.values()) if is_native else tuple.__new__(kind, items.values())
    else:
        copy = kind.__new__(kind)
    if isinstance(like, list):
        list.extend(copy, items.values())
    elif isinstance(like, collections.UserDict):
        attributes["data"] = items
    elif isinstance(like, dict):
        for key, item in items.items():
            _dict_type(like).__setitem__(copy, key, item)
        for name in [n for n, item in attributes.items() if dict.get(like, n, DROP) is item]:
            attributes[name] = items.get(name)
        if isinstance(like, collections.defaultdict):
            copy.default_factory = like.default_factory
    attributes.update({str(key): item for key, item in children if isinstance(key, _Attribute)})
    if attributes:
        vars(copy).update(attributes)
    return copy


def _dict_type(value: object) -> Any:
    """The built-in type that stores a mapping's items, beneath a subclass's own methods."""
    return collections.OrderedDict if isinstance(value, collections.OrderedDict) else dict
