"""Starts a command behind the strongest write barrier that this machine offers."""

from __future__ import annotations

import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import oomcast
from oomcast.common import debug
from oomcast.common.errors import InputError
from oomcast.common.messages.text import Text, text
from oomcast.frontend.launch import environment
from oomcast.frontend.launch.sandbox import mounts, path_shims, restrict
from oomcast.frontend.launch.scratch import Scratch, new_scratch

LAYERS = ("overlay", "kernel", "python")  # `OOMCAST_BARRIER` names the first one to be tried


def barrier_warning() -> Text | None:
    """Return the warning to show before a dry run, if the kernel cannot guard the files."""
    # macOS's sandbox is applied, but it has never been tried, so nothing is promised there.
    if _allowed("kernel") and sys.platform == "linux" and restrict.available():
        return None
    if _allowed("overlay") and _overlay_works():
        return None
    return text("launch.no_barrier")


def our_python(module: str, function: str) -> list[str]:
    """Return a command that calls a function of this package in a new Python process.

    It is isolated from the job's folder and environment variables.
    """
    path = [os.path.abspath(entry) for entry in sys.path if entry not in ("", os.getcwd())]
    path.append(str(Path(oomcast.__file__).parents[1]))
    code = f"import sys; sys.path[:] = {path!r}; import {__package__}.{module} as m; m.{function}()"
    return [sys.executable, "-IB", "-c", code]


def start_behind(
    command: list[str], env: dict[str, str], cwd: str, scratch: Scratch, caches: list[str]
) -> subprocess.Popen[bytes]:
    """Start the command behind the barrier. Only scratch and `caches` stay writable.

    Only the supervisor may call this: it has one thread, and so can run Python between fork and
    exec.
    """
    writable = [str(scratch.root), *caches]
    kernel = _allowed("kernel") and restrict.available()
    if kernel and sys.platform == "darwin":
        command = restrict.sandboxed(command, writable)
    places = [cwd, env.get("HOME", "/"), *(word.rpartition("=")[2] for word in command[1:])]

    def enter(overlay: bool) -> None:
        os.chdir(cwd)
        overlaid = mounts.overlay_everything(scratch, writable, places) if overlay else []
        os.chdir(cwd)  # again, now through the overlay
        scratch.barrier.write_text(json.dumps({"caches": caches, "overlaid": overlaid}))
        if kernel and sys.platform == "linux":
            restrict.confine([*writable, *overlaid], metadata=not overlay)

    def start(overlay: bool, env: dict[str, str]) -> subprocess.Popen[bytes]:
        return subprocess.Popen(
            command,
            env={**env, "PWD": cwd},
            stdin=subprocess.DEVNULL,
            stdout=2,
            start_new_session=True,
            preexec_fn=functools.partial(enter, overlay),
        )

    if _allowed("overlay") and sys.platform == "linux":
        try:
            return start(True, env)
        except subprocess.SubprocessError as error:
            debug.caught("starting the job under an overlay", error)
        if not kernel and _overlay_works():  # the user was not warned, so do not go on
            raise RuntimeError("the overlay could not be mounted")
    path = environment.prepend(path_shims.redirected(scratch), env["PATH"])
    return start(False, {**env, "PATH": path})


def _allowed(layer: str) -> bool:
    first = os.environ.get("OOMCAST_BARRIER") or LAYERS[0]
    if first not in LAYERS:
        raise InputError(text("launch.bad_barrier", value=first, choices=list(LAYERS)))
    return LAYERS.index(layer) >= LAYERS.index(first)


@functools.cache
def _overlay_works() -> bool:
    if sys.platform != "linux":
        return False
    with new_scratch() as scratch:
        command = [*our_python("barrier", "try_overlay"), str(scratch.root)]
        return subprocess.run(command, capture_output=True).returncode == 0


def try_overlay() -> None:
    """Mount the overlay and exit. `_overlay_works` runs this in a process of its own."""
    mounts.overlay_everything(Scratch(Path(sys.argv[1])), [sys.argv[1]], [])
