"""Converts dataclasses to and from JSON.

A file from a later release still loads: unknown fields are ignored, and a value outside a field's
`Literal` is kept as it is.
"""

from __future__ import annotations

import dataclasses
import functools
import json
import types
import typing
from typing import Any, TypeVar

T = TypeVar("T")
MAX_DEPTH = 32  # of lists and objects in a field of any type. Reports walk them by recursion.
_hints = functools.cache(typing.get_type_hints)


def dumps(value: object) -> str:
    """Encode a value, with any dataclasses in it, as one line of JSON."""
    return json.dumps(value, separators=(",", ":"), default=_plain)


def _plain(value: object) -> object:
    return stored_fields(value) if dataclasses.is_dataclass(value) else str(value)


def stored_fields(record: object) -> dict[str, object]:
    """Return a dataclass's fields under the names that they have in a file."""
    kind: type = type(record)
    return {stored: getattr(record, name) for stored, name in _names(kind).items()}


@functools.cache
def _names(kind: type) -> dict[str, str]:
    """Map each stored name to its field. A renamed field keeps its old name in `stored_as`."""
    return {f.metadata.get("stored_as", f.name): f.name for f in dataclasses.fields(kind)}


def decode(kind: type[T], value: object) -> T:
    """Build a `kind` from parsed JSON, following the type hints of its fields.

    Raises `TypeError` for a value of the wrong form, or `ValueError` if it is nested too deeply.
    """
    return typing.cast(T, _decode(kind, value))


@functools.cache
def _parts(kind: Any) -> tuple[object, tuple[object, ...]]:
    return typing.get_origin(kind), typing.get_args(kind)


def _decode(kind: Any, value: object) -> object:
    if kind is int and isinstance(value, int):  # by far the commonest
        return value
    origin, arguments = _parts(kind)
    if origin in (typing.Union, types.UnionType):
        matches = type(value) in arguments
        return value if matches else _decode(arguments[0], value)
    if origin in (list, tuple):
        items = [_decode(arguments[0], item) for item in _checked(value, list)]
        return items if origin is list else tuple(items)
    if origin is dict:
        return {key: _decode(arguments[1], item) for key, item in _checked(value, dict).items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        hints, stored = _hints(kind), _checked(value, dict)
        present = ((name, key) for key, name in _names(kind).items() if key in stored)
        return kind(**{name: _decode(hints[name], stored[key]) for name, key in present})
    if kind is int:
        return int(_checked(value, float))  # Some tools rewrite 14 as 14.0.
    if kind is Any:
        _check_depth(value, MAX_DEPTH)
    elif isinstance(value, (dict, list)):
        raise TypeError(f"a {type(value).__name__} stands where a plain value belongs")
    return value


def _checked(value: object, kind: type[T]) -> T:
    if not isinstance(value, kind):
        raise TypeError(f"a {type(value).__name__} stands where a {kind.__name__} belongs")
    return value


def _check_depth(value: object, levels_left: int) -> None:
    if isinstance(value, (dict, list)):
        if not levels_left:
            raise ValueError("a value is nested too deeply")
        for item in value.values() if isinstance(value, dict) else value:
            _check_depth(item, levels_left - 1)
