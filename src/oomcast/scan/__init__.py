"""Measures a dataset in tokens, and finds the rows that are dangerous to train on."""

import importlib
import sys
import types
from typing import Any


class _Callable(types.ModuleType):
    """Importing this package hides the function `oomcast.scan`, so it answers for it."""

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return importlib.import_module("oomcast.api").scan(*arguments, **options)


sys.modules[__name__].__class__ = _Callable
