"""Finds a job that counts its own passes, in code that a skipped micro-batch would not run.

A `compute_loss` that begins with `self.calls += 1`, and adds a term once `self.calls > 100`, would
never add it in a forecast that skips. No check could see that, since the count would stay low.
"""

from __future__ import annotations

import argparse
import ast
import collections
import contextlib
import functools
import sys
import types
from collections.abc import Iterable, Iterator

import torch

from oomcast.agent import frames
from oomcast.agent.source import source_of

LOOKS = 3  # at each kind of call. The first may do one-time work.
MAX_DEPTH, MAX_ITEMS, MAX_OBJECTS = 5, 256, 20_000  # of the search through the job's variables
Variable = tuple[int, object]  # the id of what holds it, and its name or index there


class Counters:
    """Compares the job's integer variables before and after the first calls that can be skipped."""

    def __init__(self) -> None:
        self.found: str | None = None  # the name of a counter that steers the job
        self._looks = collections.Counter[object]()
        self._changes = collections.Counter[Variable]()

    @contextlib.contextmanager
    def watching(self, name: object, *roots: object) -> Iterator[None]:
        """Watch one executed call. `roots` are the objects whose methods run in it."""
        self._looks[name] += 1
        if self.found or self._looks[name] > LOOKS:
            yield
            return
        before = _Search(roots).integers
        yield
        for variable, (label, value) in _Search(roots).integers.items():
            if variable not in before or before[variable][1] != value:
                self._changes[variable] += 1
                if self._changes[variable] >= LOOKS and _steers(label):
                    self.found = label


class _Search:
    """Collects the integers that the user's own code can reach, each with the name it goes by."""

    def __init__(self, roots: Iterable[object]) -> None:
        self.integers: dict[Variable, tuple[str, int]] = {}
        self._seen: set[int] = set()
        self._stock: set[int] = set()  # A library's modules have no variables of the user's.
        self._queue = collections.deque(("", root, 0) for root in (*roots, *_user_modules()))
        while self._queue and len(self._seen) < MAX_OBJECTS:
            self._visit(*self._queue.popleft())

    def _visit(self, label: str, holder: object, depth: int) -> None:
        if id(holder) in self._seen:
            return
        self._seen.add(id(holder))
        if issubclass(type(holder), torch.nn.Module):
            self._queue += [(label, part, depth) for part in self._parts_of(holder)]
        for key, value in _variables_of(holder):
            name = key if isinstance(key, str) and key.isidentifier() else label
            if type(value) is int:
                self.integers[id(holder), key] = name, value
            elif depth < MAX_DEPTH:
                self._queue.append((name, value, depth + 1))

    def _parts_of(self, module: object) -> Iterator[object]:
        """Yield a module's forward hooks, and the user's own modules and hooks within it."""
        stock = [module]
        for attributes in map(vars, stock):
            if attributes.get("_forward_hooks") or attributes.get("_forward_pre_hooks"):
                yield from attributes["_forward_hooks"].values()
                yield from attributes["_forward_pre_hooks"].values()
            for child in attributes.get("_modules", {}).values():
                if _is_users(type(child).__module__):
                    yield child
                elif child is not None and id(child) not in self._stock:
                    self._stock.add(id(child))
                    stock.append(child)


def _variables_of(holder: object) -> Iterable[tuple[object, object]]:
    """Return what an object holds, if it is a small container or belongs to the user's code."""
    if type(holder) in (dict, collections.defaultdict, collections.Counter, list):
        assert isinstance(holder, dict | list)
        if len(holder) > MAX_ITEMS:
            return ()
        return list(holder.items() if isinstance(holder, dict) else enumerate(holder))
    if type(holder) is types.FunctionType:
        if not frames.is_users(holder.__code__.co_filename):
            return ()
        closure = zip(holder.__code__.co_freevars, holder.__closure__ or (), strict=True)
        return [(name, cell.cell_contents) for name, cell in closure if cell != types.CellType()]
    kind = holder if type(holder) is type else type(holder)
    if type(holder) is types.ModuleType:
        return list(vars(holder).items()) if frames.is_users_module(holder) else ()
    if kind in (types.SimpleNamespace, argparse.Namespace) or _is_users(kind.__module__):
        return [*getattr(holder, "__dict__", {}).items(), ("", type(holder))]
    return ()


@functools.cache
def _is_users(module: str) -> bool:
    return frames.is_users_module(sys.modules.get(module))


def _user_modules() -> list[types.ModuleType]:
    return _user_modules_among(len(sys.modules))


@functools.lru_cache(1)
def _user_modules_among(count: int) -> list[types.ModuleType]:
    """There are thousands of modules, so they are looked at again only if their count changes."""
    modules = [each for each in list(sys.modules.values()) if type(each) is types.ModuleType]
    return [module for module in modules if frames.is_users_module(module)]


@functools.cache
def _steers(name: str) -> bool:
    """Whether the user's code may decide something by this variable, and not only report it.

    It may if a condition reads it, or if a function that changes it also computes with it.
    """
    for module in _user_modules():
        source = source_of(frames.file_of(module))
        for node in source.nodes if source else ():
            if _mentions(getattr(node, "test", None), name):
                return True
            if isinstance(node, ast.FunctionDef) and _changes_and_uses(node, name):
                return True
    return False


def _changes_and_uses(function: ast.FunctionDef, name: str) -> bool:
    changes = uses = False
    for node in ast.walk(function):
        if isinstance(node, ast.Assign | ast.AugAssign):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            stores = any(_mentions(target, name) for target in targets)
            changes |= stores
            uses |= not stores and _mentions(node.value, name)
        elif isinstance(node, ast.Return | ast.For):
            uses |= _mentions(node.value if isinstance(node, ast.Return) else node.iter, name)
    return changes and uses


def _mentions(expression: ast.AST | None, name: str) -> bool:
    """Whether an expression has this name as a variable, an attribute or a key."""
    nodes = ast.walk(expression) if expression else ()
    return any(
        getattr(node, field, None) == name for node in nodes for field in ("id", "attr", "value")
    )
