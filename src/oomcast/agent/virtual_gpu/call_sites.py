"""The line of the job, or of one of its libraries, that is running."""

from __future__ import annotations

import os
import sys
from types import FrameType

import torch

import oomcast
from oomcast.agent.virtual_gpu import torch_private
from oomcast.agent.virtual_gpu.journal import Site
from oomcast.agent.virtual_gpu.thread_state import tls

MAX_NODES = 10**6
_OURS = os.path.dirname(oomcast.__file__) + os.sep
_TORCH = os.path.dirname(torch.__file__) + os.sep
_PLUMBING = (_TORCH, _OURS, os.path.dirname(os.__file__) + os.sep + "contextlib", "<")
_TELLING = (
    _TORCH + "optim",
    _TORCH + "distributed",
    _OURS + "recipes",
    _OURS + os.path.join("agent", "guard"),
    "<string",
)


class _Skipped(dict[str, bool]):
    def __missing__(self, file: str) -> bool:
        self[file] = file.startswith(_PLUMBING) and not file.startswith(_TELLING)
        return self[file]


_skipped = _Skipped()
_forward: dict[int | None, tuple[Site | None, str]] = {}  # by autograd node


def current() -> Site | None:
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        file = frame.f_code.co_filename
        # A method that a library has rewritten with `exec` has no line to show.
        if not _skipped[file] and not (file == "<string>" and "__file__" in frame.f_globals):
            return file, frame.f_lineno
        frame = frame.f_back
    return None


def origin(module: str) -> tuple[Site | None, str]:
    """For what autograd itself makes in backward, the line and module of the op in forward."""
    if tls.backward and tls.call is None and (found := _forward.get(torch_private.running_node())):
        return found
    found = current(), module
    if len(_forward) >= MAX_NODES:
        _forward.clear()
    _forward.setdefault(torch_private.last_node(), found)
    return found


def forget_graph() -> None:
    _forward.clear()


def is_library(site: Site | None) -> bool:
    return site is None or "-packages" + os.sep in site[0] or site[0].startswith(_OURS)
