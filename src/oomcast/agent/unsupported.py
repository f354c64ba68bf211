"""Ends a dry run at once if it cannot forecast the job, before that starts a cluster or server."""

from __future__ import annotations

import functools
import os
import sys
from types import ModuleType
from typing import NoReturn

from oomcast.agent import patching
from oomcast.common.capture.file import Writer
from oomcast.common.capture.job import Unsupported
from oomcast.common.catalog.unsupported import CALLS, MODULES, in_command


def install(writer: Writer) -> None:
    # A script's own arguments are left out, since they may be anything.
    if name := in_command(getattr(sys, "orig_argv", [])[1:3]):
        _refuse(writer, name)
    sys.meta_path.insert(0, _Watcher(writer))
    for module, (function, name) in CALLS.items():
        patching.when_imported(module)(functools.partial(_refuse_call, writer, function, name))


class _Watcher:
    """Sees each import before the module is looked for, and so even if it is not installed."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name in MODULES:
            _refuse(self._writer, MODULES[name])


def _refuse_call(writer: Writer, function: str, name: str, module: ModuleType) -> None:
    *classes, function = function.split(".")
    owner = functools.reduce(getattr, classes, module)
    patching.wrap(owner, function, optional=True)(lambda *_, **__: _refuse(writer, name))


def _refuse(writer: Writer, name: str) -> NoReturn:
    writer.write(Unsupported(name))
    os._exit(3)
