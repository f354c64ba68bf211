"""Finds the `except` clause, if any, that would catch an OOM error raised at this moment."""

from __future__ import annotations

import ast
import functools
import linecache
import re
import sys
from types import CodeType, FrameType
from typing import NamedTuple

from oomcast.agent import frames
from oomcast.agent.source import source_of

CATCHES = {"OutOfMemoryError", "RuntimeError", "Exception", "BaseException"}
# A library catches broad errors for many reasons, so it counts only if it speaks of this one.
_SPEAKS_OF_OOM = re.compile(r"out of memory|OutOfMemory|is_oom", re.IGNORECASE)


class _Guarded(NamedTuple):
    lines: range  # of a `try` block
    handler: int  # the line of its `except`


def enclosing_handler() -> str | None:
    """Return the innermost such clause on the stack, as "file:line"."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        file = frame.f_code.co_filename
        for guarded in _guarded_blocks(file) if _may_catch(frame.f_code) else ():
            if frame.f_lineno in guarded.lines:
                return frames.site(file, guarded.handler)
        frame = frame.f_back
    return None


@functools.cache
def _may_catch(code: CodeType) -> bool:
    """Whether a function's file is worth parsing. That takes long for one such as `Trainer`'s."""
    if frames.is_ours(code.co_filename) or frames.is_torch(code.co_filename):
        return False
    last = max((line or 0 for _, _, line in code.co_lines()), default=0)
    lines = linecache.getlines(code.co_filename)[max(code.co_firstlineno - 1, 0) : last]
    return not lines or any("except" in line or "suppress" in line for line in lines)


@functools.cache
def _guarded_blocks(file: str) -> list[_Guarded]:
    may_handle = frames.is_users(file) or any(map(_SPEAKS_OF_OOM.search, linecache.getlines(file)))
    if not may_handle or (source := source_of(file)) is None:
        return []
    blocks = [
        _Guarded(range(node.body[0].lineno, node.handlers[0].lineno), handler.lineno)
        for node in source.nodes
        if isinstance(node, ast.Try)
        for handler in node.handlers
        if _catches_oom(handler)
    ]
    blocks += [
        _Guarded(range(node.body[0].lineno, (node.end_lineno or 0) + 1), node.lineno)
        for node in source.nodes
        if isinstance(node, ast.With)
        for item in node.items
        if "suppress" in _names(item) and _names(item) & CATCHES
    ]
    return sorted(blocks, key=lambda block: len(block.lines))


def _names(expression: ast.AST) -> set[str]:
    return {getattr(node, field, "") for node in ast.walk(expression) for field in ("id", "attr")}


def _catches_oom(handler: ast.ExceptHandler) -> bool:
    """Whether a clause matches PyTorch's OOM error, and does not always raise it again."""
    names = _names(handler.type) if handler.type else CATCHES
    matches = bool(names & CATCHES) or any("OOM" in name.upper() for name in names)
    leaves = (ast.Continue, ast.Break, ast.Return)
    goes_on = any(isinstance(node, leaves) for node in ast.walk(handler))
    return matches and (goes_on or not isinstance(handler.body[-1], ast.Raise))
