"""Puts a package of ours under the name of one that cannot be imported without a GPU."""

from __future__ import annotations

import contextlib
import importlib.machinery
import importlib.metadata
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any


def installed_version(distribution: str) -> str:
    """The version that is really installed, or "". Ask before a stand-in answers for it."""
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.version(distribution)
    return ""


class StandInPackage:
    """The import hook that finds a stand-in's modules and its metadata. Subclasses fill them."""

    def __init__(self, name: str, version: Callable[[], str]) -> None:
        self.name, self.version = name, version

    def has_module(self, name: str) -> bool:
        raise NotImplementedError

    def exec_module(self, module: ModuleType) -> None:
        raise NotImplementedError

    def find_spec(
        self, name: str, path: object = None, target: object = None
    ) -> importlib.machinery.ModuleSpec | None:
        if not self.has_module(name):
            return None
        loader: Any = self
        return importlib.machinery.ModuleSpec(
            name, loader, is_package=not name.endswith(".__main__")
        )

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> None:
        return None

    def find_distributions(
        self, context: importlib.metadata.DistributionFinder.Context
    ) -> Iterator[_Distribution]:
        if (context.name or self.name).replace("-", "_") == self.name:
            yield _Distribution(self)


class _Distribution(importlib.metadata.Distribution):
    """The metadata by which libraries learn that the package is installed."""

    def __init__(self, package: StandInPackage) -> None:
        self._package = package

    def read_text(self, filename: str) -> str | None:
        name, version = self._package.name, self._package.version()
        metadata = f"Name: {name.replace('_', '-')}\nVersion: {version}\n"
        return {"METADATA": metadata, "top_level.txt": name}.get(filename)

    def locate_file(self, path: Any) -> Any:
        return path
