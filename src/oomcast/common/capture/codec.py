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
    """Build a `kind` from parsed JSON, following the type hints of its fields."""
    return typing.cast(T, _decode(kind, value))


@functools.cache
def _parts(kind: Any) -> tuple[object, tuple[object, ...]]:
    return typing.get_origin(kind), typing.get_args(kind)


def _decode(kind: Any, value: object) -> object:
    if kind is int and isinstance(value, (str, dict, list)):
        raise TypeError(f"{value!r} is not a number")
    if not isinstance(value, (dict, list)):
        return value
    origin, arguments = _parts(kind)
    if origin in (typing.Union, types.UnionType):
        return _decode(arguments[0], value)
    if origin is list:
        return [_decode(arguments[0], item) for item in value]
    if origin is tuple:
        return tuple(_decode(arguments[0], item) for item in value)
    if isinstance(value, dict):
        if origin is dict:
            return {key: _decode(arguments[1], item) for key, item in value.items()}
        if isinstance(kind, type) and dataclasses.is_dataclass(kind):
            hints = _hints(kind)
            present = ((name, key) for key, name in _names(kind).items() if key in value)
            return kind(**{name: _decode(hints[name], value[key]) for name, key in present})
    return value
