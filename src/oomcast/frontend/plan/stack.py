"""Moves a job into an environment of ours, and says how that differs from the job's own."""

from __future__ import annotations

import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from oomcast.common.capture.job import Note
from oomcast.common.catalog.frameworks import OLDEST_PYTHON, VLLM_VARIABLE
from oomcast.common.errors import InputError
from oomcast.common.messages.text import Text, text
from oomcast.frontend.stacks import build, choice, installed, listing
from oomcast.frontend.stacks.choice import SUBSTITUTES, Order

MAX_NAMES = 8  # of packages, in one sentence


class Installer(Protocol):
    """Whoever is asked before an environment is built, and is shown its progress."""

    def may_install(self, what: Text) -> bool: ...

    def installing(self, line: str) -> None: ...


@dataclass(frozen=True)
class Stack:
    """An environment of ours in which a job is forecast."""

    python: Path
    variables: dict[str, str]  # for the job
    notes: list[Note]
    reported_torch: str = ""
    is_active: bool = False  # It takes the place of the active environment, and not of one Python.

    def command(self, command: list[str]) -> list[str]:
        """Return the command with its program from this environment, if that is the active one."""
        own = self.python.with_name(Path(command[0]).name)
        return [str(own), *command[1:]] if self.is_active and own.exists() else command


def for_requirements(path: Path, is_notebook: bool, installer: Installer) -> Stack:
    """Return the stack with the packages that a file lists."""
    listed = listing.read(path)
    order = choice.for_listing(listed, "{}.{}".format(*sys.version_info))
    if is_notebook:
        order.wanted = {"ipython": "ipython", "packaging": "packaging"} | order.wanted
    made = _built(order, text("stacks.for_file", path=str(path)), installer)
    if made is None:
        raise InputError(text("stacks.declined"))
    variables = {
        "PATH": os.pathsep.join([str(made.python.parent), os.environ.get("PATH", os.defpath)]),
        "VIRTUAL_ENV": str(made.folder),
    }
    for package, variable in (("flash-attn", "OOMCAST_FLASH_ATTN"), ("vllm", VLLM_VARIABLE)):
        if wanted := listed.packages.get(package):  # A stand-in takes its place.
            variables[variable] = choice.pinned(wanted).partition("+")[0] or "1"
    said = [text("stacks.from_file", path=str(path)), *_differences(order, made)]
    notes = [Note("assumption", words) for words in said]
    return Stack(made.python, variables, notes, order.reported_torch, is_active=True)


def in_place_of(python: str, installer: Installer) -> Stack | None:
    """Return the stack for a job whose own Python or torch is too old. None if it is declined."""
    own = installed.inspect(python)
    order = choice.beside(own)
    made = _built(order, text("stacks.for_old", python=python), installer)
    if made is None:
        return None
    said = _differences(order, made)
    if own.python < OLDEST_PYTHON:
        said.insert(0, text("stacks.python", version="{}.{}".format(*own.python)))
    variables = {"OOMCAST_OLD_PREFIX": own.prefix, "OOMCAST_NEW_PYTHON": str(made.python)}
    notes = [Note("assumption", words) for words in said]
    return Stack(made.python, variables, notes, order.reported_torch)


def _built(order: Order, why: Text, installer: Installer) -> build.Environment | None:
    if found := build.cached(order):
        return found
    what = text("stacks.will_install", why=why, folder=str(build.folder_for(order)))
    return build.build(order, installer.installing) if installer.may_install(what) else None


def _differences(order: Order, made: build.Environment) -> list[Text]:
    said = []
    if order.reported_torch:
        said.append(text("stacks.torch", own=order.reported_torch, used=SUBSTITUTES["torch"]))
    if made.changed:
        said.append(text("stacks.changed", names=_few(made.changed)))
    if absent := [*order.left_out, *made.missing]:
        said.append(text("stacks.left_out", names=_few(absent)))
    return said


def _few(names: list[str]) -> list[str | Text]:
    more = [text("stacks.more", count=len(names) - MAX_NAMES)] if len(names) > MAX_NAMES else []
    return [*names[:MAX_NAMES], *more]
