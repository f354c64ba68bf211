"""The one way in which other people's libraries are patched."""

from __future__ import annotations

import functools
import importlib.abc
import importlib.machinery
import inspect
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

Hook = Callable[[Any], None]
_MISSING = object()
_undo: list[tuple[Any, str, Any]] = []


class MissingTargetError(RuntimeError):
    """A library no longer has something that oomcast needs to patch."""

    def __init__(self, owner: Any, name: str) -> None:
        module = owner.__name__ if inspect.ismodule(owner) else owner.__module__
        library = module.partition(".")[0]
        version = getattr(sys.modules.get(library), "__version__", "of unknown version")
        where = getattr(owner, "__name__", type(owner).__name__)
        super().__init__(f"{library} {version} has no {where}.{name}, which oomcast relies on")


def replace(owner: Any, name: str, value: Any, *, create: bool = False) -> None:
    """Set an attribute. `create` allows one that this version or build lacks."""
    if not create and inspect.getattr_static(owner, name, _MISSING) is _MISSING:
        raise MissingTargetError(owner, name)
    _undo.append((owner, name, vars(owner).get(name, _MISSING)))
    setattr(owner, name, value)


def wrap(owner: Any, name: str, *, optional: bool = False) -> Callable[[Callable[..., Any]], None]:
    """Decorate `wrapper(original, *args, **kwargs)` to run in place of `owner.name`."""

    def apply(wrapper: Callable[..., Any]) -> None:
        found = inspect.getattr_static(owner, name, _MISSING)
        if found is _MISSING:
            if optional:
                return
            raise MissingTargetError(owner, name)
        binding = type(found) if isinstance(found, (classmethod, staticmethod)) else None
        original = found.__func__ if binding else getattr(owner, name)

        @functools.wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        replace(owner, name, binding(patched) if binding else patched)

    return apply


def undo_all() -> None:
    while _undo:
        owner, name, value = _undo.pop()
        if value is _MISSING:
            delattr(owner, name)
        else:
            setattr(owner, name, value)


def when_imported(name: str) -> Callable[[Hook], None]:
    """Decorate `hook(module)` to run as soon as the job has imported `name`, or now if it has."""

    def register(hook: Hook) -> None:
        if name in sys.modules:
            spec = getattr(sys.modules[name], "__spec__", None)
            if spec is not None and getattr(spec, "_initializing", False):
                spec.__class__ = _Unfinished
                vars(spec).setdefault("hooks", []).append(hook)
            else:
                hook(sys.modules[name])
            return
        if _watcher not in sys.meta_path:
            sys.meta_path.insert(0, _watcher)
        _watcher.hooks.setdefault(name, []).append(hook)

    return register


class _Unfinished(importlib.machinery.ModuleSpec):
    """The spec of a module that is half imported, as is whichever one first imports torch."""

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "_initializing" and not value:  # the import system's last act
            for hook in vars(self).pop("hooks", []):
                if self.name in sys.modules:
                    hook(sys.modules[self.name])


class _Watcher(importlib.abc.MetaPathFinder):
    def __init__(self) -> None:
        self.hooks: dict[str, list[Hook]] = {}

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name not in self.hooks:
            return None
        finders = (f for f in sys.meta_path if f is not self and hasattr(f, "find_spec"))
        spec = next(filter(None, (f.find_spec(name, path, target) for f in finders)), None)
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader, self.hooks)
        return spec


class _Loader(importlib.abc.Loader):
    def __init__(self, loader: Any, hooks: dict[str, list[Hook]]) -> None:
        self._loader, self._hooks = loader, hooks

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> Any:
        return self._loader.create_module(spec)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        name = module.__spec__.name
        module.__spec__.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        for hook in self._hooks.pop(name, []):
            hook(sys.modules[name])  # a lazy module replaces itself there


_watcher = _Watcher()
