"""Writes a change of settings in a framework's own keys, ready to be passed or pasted."""

from __future__ import annotations

import json
import shlex
from collections.abc import Container, Mapping

from oomcast.common.catalog.frameworks import FRAMEWORKS, Style, own_keys
from oomcast.common.catalog.settings import SETTINGS, VALUE, Changes, Keys


def translate(
    changes: Changes,
    framework: str | None,
    given: Container[str] = (),
    release: tuple[int, ...] = (),
) -> tuple[Keys, Changes]:
    """Return the changes in the framework's keys, and the changes that it has no key for.

    `given` holds the keys that the job has now, and `release` is the framework's, if it is known. A
    job for an older release keeps that release's keys, and a key that would clash is turned off.

    A name that is not one of our settings is taken to be the framework's own.
    Changes of the launch, such as the number of GPUs, are in neither result.
    """
    keys: Keys = {}
    rest: Changes = {}
    for name, value in changes.items():
        if name in SETTINGS and SETTINGS[name].changes_launch:
            continue
        found = own_keys(framework or "plain", name, value) if name in SETTINGS else {name: value}
        if framework is None or found is None:
            rest[name] = value
        else:
            keys |= _in_the_jobs_release(found, framework, given, release)
            conflicts = FRAMEWORKS[framework].conflicts
            clashing = (other for key in found if found[key] for other in conflicts.get(key, ()))
            keys |= {other: False for other in clashing if other in given}
    return keys, rest


def _in_the_jobs_release(
    keys: Keys, framework: str, given: Container[str], release: tuple[int, ...]
) -> Keys:
    old_keys = FRAMEWORKS[framework].old_keys
    older = {
        each.current: each
        for each in old_keys
        if (each.sign or each.old) in given or () < release < each.before
    }
    renamed: Keys = {}
    for key, value in keys.items():
        if old_key := older.get(key):
            renamed[old_key.old] = value if old_key.value is VALUE else old_key.value
        else:
            renamed[key] = value
    return renamed


def as_flags(keys: Mapping[str, object], style: Style = "flags") -> list[str]:
    """Return the keys as the words of a command line."""
    words = []
    for key, value in keys.items():
        if style == "switches" and isinstance(value, bool):
            words.append(f"--{key}" if value else f"--no-{key}")
        else:
            words += [f"--{key}", _word(value)]
    return words


def as_lines(keys: Mapping[str, object], style: Style) -> list[str]:
    """Return the keys as lines to paste into a YAML file, a Python call or a command."""
    if not keys:
        return []
    if style == "yaml":
        return [f"{key}: {_word(value)}" for key, value in keys.items()]
    if style == "python":
        return [", ".join(f"{key}={value!r}" for key, value in keys.items())]
    return [shlex.join(as_flags(keys, style))]


def _word(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)
