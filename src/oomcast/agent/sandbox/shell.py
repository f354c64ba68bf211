"""The file commands of a shell script, for machines with no overlay. They use the patched `os`."""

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
    tool, options, names = sys.argv[1], *_parse(sys.argv[2:])
    try:
        if tool == "tee":
            _tee(names, options)
        elif tool in TRANSFERS:
            for source, target in _pairs(names, options):
                TRANSFERS[tool](source, target, options)
        else:
            for name in names[1:] if tool == "chmod" else names:
                SINGLES[tool](name, options)
    except OSError as error:
        sys.exit(f"{tool}: {error.filename}: {error.strerror or error}")


def _parse(words: list[str]) -> tuple[str, list[str]]:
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


SINGLES: dict[str, Callable[[str, str], object]] = {
    "chmod": lambda name, _: os.stat(name),
    "mkdir": lambda name, options: Path(name).mkdir(0o777, "p" in options, "p" in options),
    "rm": _remove,
    "rmdir": lambda name, _: os.rmdir(name),
    "touch": lambda name, _: Path(name).touch(),
}
TRANSFERS: dict[str, Callable[[str, str, str], object]] = {
    "cp": _copy,
    "ln": _link,
    "mv": lambda source, target, _: os.replace(source, target),
}
