"""Keeps Python's garbage collector from slowing a dry run.

Importing torch and transformers makes about a million objects, and the collector would walk them
again and again. So it runs seldom until the job makes its first weight, and it leaves alone what
those imports have made. One of the job's own first objects may be among that, and may come to hold
GPU memory, so they all return as soon as anything may be looking for it.
"""

from __future__ import annotations

import atexit
import gc
import sys
from collections.abc import Callable

from oomcast.agent import frames, patching

WHILE_IMPORTING = 200_000  # new objects between two collections; Python's own figure is 700
# The journal's many objects would trigger full collections that a real run does not have.
FULL_COLLECTION_EVERY = 300  # collections of the middle generation
LARGE_IMPORTS = (
    "torch", "transformers.modeling_utils", "transformers.trainer", "peft", "trl", "deepspeed",
)  # fmt: skip
_usual, _middle, _ = gc.get_threshold()
_has_trained = _has_frozen = False


def install() -> None:
    gc.set_threshold(WHILE_IMPORTING, _middle, FULL_COLLECTION_EVERY)
    atexit.register(gc.freeze)  # This spares the collection at exit, which takes a second.
    for name in LARGE_IMPORTS:
        patching.when_imported(name)(_freeze)
    patching.wrap(gc, "collect")(_collect)


def imports_are_over() -> None:
    """Note that the job makes a weight or uses the GPU. Cycles are now freed as in a real run."""
    if gc.get_threshold()[0] == WHILE_IMPORTING:
        gc.set_threshold(_usual)


def training_began() -> None:
    global _has_trained
    _has_trained = True


def thaw() -> None:
    """Show the collector every object again."""
    if _has_frozen:
        gc.unfreeze()


def _freeze(_: object) -> None:
    global _has_frozen
    if gc.get_threshold()[0] == WHILE_IMPORTING:
        _has_frozen = True
        gc.freeze()


def _collect(original: Callable[..., int], *args: object, **kwargs: object) -> int:
    """Libraries collect out of habit as they set up. A script does so to free something."""
    caller = sys._getframe(1).f_back  # past the patch's own frame
    if _has_trained or (caller and not frames.is_installed(caller.f_code.co_filename)):
        thaw()
    return original(*args, **kwargs)
