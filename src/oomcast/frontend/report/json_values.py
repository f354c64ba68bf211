"""Turns an answer into the plain values that JSON holds."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from oomcast.common.messages.text import Text


def plain_fields(fields: Mapping[str, object], language: str) -> dict[str, object]:
    return {name: to_plain(value, language) for name, value in fields.items()}


def to_plain(value: object, language: str) -> object:
    """Turn messages into sentences, dataclasses into dicts and tuples into lists, at any depth."""
    if isinstance(value, Text):
        return value.render(language)
    if dataclasses.is_dataclass(value):
        return plain_fields(vars(value), language)
    if isinstance(value, dict):
        return plain_fields(value, language)
    if isinstance(value, (list, tuple)):
        return [to_plain(item, language) for item in value]
    return value
