"""This module implements `rm`, `mv`, `cp` and a few other commands, for a dry run with no overlay.

There the real programs would be refused, or would change real files. So a shell script finds shims
on its PATH that run this module, whose writes go through the patched `os`. Only the common options
are understood.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

LONG_OPTIONS = {
    "--append": "a",
    "--force": "f",
    "--no-target-directory": "T",
    "--parents": "p",
    "--recursive": "r",
    "--symbolic": "s",
    "--target-directory": "t",
}


def main() -> None:
    """Run the command that the first argument names."""
    tool = sys.argv[1]
    options, names = _parse(sys.argv[2:])
    try:
        if tool == "tee":
            _tee(names, options)
        elif tool in SOURCE_TO_TARGET:
            for source, target in _pairs(names, options):
                SOURCE_TO_TARGET[tool](source, target, options)
        else:
            for name in names[1:] if tool == "chmod" else names:
                ON_EACH_FILE[tool](name, options)
    except OSError as error:
        sys.exit(f"{tool}: {error.filename}: {error.strerror or error}")


def _parse(words: list[str]) -> tuple[str, list[str]]:
    """Split a command's arguments into its options, as a string of letters, and its file names."""
    options, rest = "", iter(words)
    names: list[str] = []
    for word in rest:
        if word == "--":
            names += rest
        elif word.startswith("--"):
            option, _, value = word.partition("=")
            options += LONG_OPTIONS.get(option, "")
            names += [value] if value and option in LONG_OPTIONS else []
        elif word.startswith("-") and word != "-":
            options += word[1:]
        else:
            names.append(word)
    return options, names


def _pairs(names: list[str], options: str) -> list[tuple[str, str]]:
    """Pair each source of a `cp`, `mv` or `ln` with the path that it goes to."""
    *sources, target = [*names[1:], names[0]] if "t" in options else names
    if not sources:
        sources, target = [target], "."
    if "T" in options or not os.path.isdir(target) or ("n" in options and os.path.islink(target)):
        return [(source, target) for source in sources]
    return [(name, os.path.join(target, os.path.basename(name.rstrip("/")))) for name in sources]


def _tee(names: list[str], options: str) -> None:
    with contextlib.ExitStack() as stack:
        mode = "ab" if "a" in options else "wb"
        files = [stack.enter_context(open(name, mode)) for name in names]
        while data := os.read(0, 65_536):
            for file in (sys.stdout.buffer, *files):
                file.write(data)
                file.flush()


def _remove(name: str, options: str) -> None:
    if "r" in options.lower() and os.path.isdir(name) and not os.path.islink(name):
        shutil.rmtree(name)
    elif "f" not in options or os.path.lexists(name):
        os.remove(name)


def _copy(source: str, target: str, options: str) -> None:
    if os.path.isdir(source) and set(options) & set("rRa"):
        shutil.copytree(source, target, dirs_exist_ok=True)
    else:
        shutil.copy(source, target)


def _link(source: str, target: str, options: str) -> None:
    if "f" in options:
        _remove(target, "f")
    (os.symlink if "s" in options else os.link)(source, target)


ON_EACH_FILE: dict[str, Callable[[str, str], object]] = {
    "chmod": lambda name, _: os.stat(name),  # It only checks that the file exists.
    "mkdir": lambda name, options: Path(name).mkdir(
        parents="p" in options, exist_ok="p" in options
    ),
    "rm": _remove,
    "rmdir": lambda name, _: os.rmdir(name),
    "touch": lambda name, _: Path(name).touch(),
}
SOURCE_TO_TARGET: dict[str, Callable[[str, str, str], object]] = {
    "cp": _copy,
    "ln": _link,
    "mv": lambda source, target, _: os.replace(source, target),
}
