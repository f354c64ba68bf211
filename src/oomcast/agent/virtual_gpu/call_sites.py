"""Finds the line of the job, or of one of its libraries, that caused an allocation or a note."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from types import FrameType

import torch

from oomcast.agent import frames, guard
from oomcast.agent.virtual_gpu import torch_private
from oomcast.agent.virtual_gpu.journal import Site
from oomcast.agent.virtual_gpu.thread_state import tls

MAX_NODES = 10**6  # autograd nodes whose origin is remembered
_OURS = frames.PACKAGE
_TORCH = frames.folder_of(torch)
# Frames in files that start with `_PLUMBING` are passed over, but not those in `_EXCEPTIONS`.
_PLUMBING = (_TORCH, _OURS, os.path.dirname(os.__file__) + os.sep + "contextlib", "<")
_EXCEPTIONS = (
    _TORCH + "optim",
    _TORCH + "distributed",
    frames.RECIPES,
    frames.folder_of(guard),
    "<string",
)


class _Skipped(dict[str, bool]):
    """A cache of whether the frames of each file are passed over."""

    def __missing__(self, file: str) -> bool:
        self[file] = file.startswith(_PLUMBING) and not file.startswith(_EXCEPTIONS)
        return self[file]


_skipped = _Skipped()
# The line and the module that made each autograd node, by its sequence number.
_forward: dict[int | None, tuple[Site | None, str]] = {}


def current() -> Site | None:
    """The innermost running line that is not PyTorch's plumbing or ours."""
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        file = frame.f_code.co_filename
        # A method that a library has rewritten with `exec` has no line to show.
        if not _skipped[file] and not (file == "<string>" and "__file__" in frame.f_globals):
            return file, frame.f_lineno
        frame = frame.f_back
    return None


def running_frames() -> Iterator[FrameType]:
    """The frames that are not PyTorch's plumbing or ours, from the innermost outwards."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if not _skipped[frame.f_code.co_filename]:
            yield frame
        frame = frame.f_back


def origin(module: str) -> tuple[Site | None, str]:
    """The line and the model's module to blame for an allocation that is being made now.

    What autograd itself allocates in backward is blamed on the matching operator in forward.
    """
    recomputes = module and torch.is_grad_enabled()  # A checkpoint runs forward's own lines again.
    by_autograd = tls.backward and tls.call is None and not recomputes
    if by_autograd and (found := _forward.get(torch_private.running_node())):
        return found
    found = current(), module
    if len(_forward) >= MAX_NODES:
        _forward.clear()
    _forward.setdefault(torch_private.last_node(), found)
    return found


def forget_graph() -> None:
    """Drop the origins of autograd's nodes, once a backward pass is over."""
    _forward.clear()


def is_library(site: Site | None) -> bool:
    """Whether a line belongs to an installed package or to oomcast, and not to the user's code."""
    return site is None or frames.is_installed(site[0]) or site[0].startswith(_OURS)
