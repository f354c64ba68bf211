"""Gives `inspect.getmodule` a quick way to find the module of a frame.

Its own way resolves the path of every module that has been imported, and PyTorch asks it whenever
a library registers an operator. Those tens of thousands of `lstat` calls are slow behind the
barrier.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from types import FrameType, ModuleType

from oomcast.agent import patching


def install() -> None:
    patching.wrap(inspect, "getmodule")(_module_of)


def _module_of(
    original: Callable[..., ModuleType | None], *args: object, **kwargs: object
) -> ModuleType | None:
    if args and type(frame := args[0]) is FrameType:
        names = frame.f_globals
        module = sys.modules.get(names.get("__name__", ""))
        is_its_file = names.get("__file__") == frame.f_code.co_filename
        if is_its_file and getattr(module, "__dict__", None) is names:
            return module
    return original(*args, **kwargs)
