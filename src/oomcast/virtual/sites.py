"""The line of the job, or of one of its libraries, that is running."""

from __future__ import annotations

import os
import sys
from types import FrameType

import torch

import oomcast
from oomcast.forecast.journal import Site

_OURS = os.path.dirname(oomcast.__file__) + os.sep
_TORCH = os.path.dirname(torch.__file__) + os.sep
_PLUMBING = (_TORCH, _OURS, os.path.dirname(os.__file__) + os.sep + "contextlib", "<")
_TELLING = (_TORCH + "optim", _TORCH + "distributed", _OURS + "recipes", _OURS + "guard", "<string")


class _Skipped(dict[str, bool]):
    def __missing__(self, file: str) -> bool:
        self[file] = file.startswith(_PLUMBING) and not file.startswith(_TELLING)
        return self[file]


_skipped = _Skipped()


def current() -> Site | None:
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        file = frame.f_code.co_filename
        # A method that a library has rewritten with `exec` has no line to show.
        if not _skipped[file] and not (file == "<string>" and "__file__" in frame.f_globals):
            return file, frame.f_lineno
        frame = frame.f_back
    return None


def is_library(site: Site | None) -> bool:
    return site is None or "-packages" + os.sep in site[0] or site[0].startswith(_OURS)
