"""Answers `import vllm`, and the import of any module within it.

Trainers import many of vLLM's internals, mostly to patch them. Each name that we do not model is a
class that can be imported, patched and derived from. Calling it ends the forecast as a limit of
ours, since it might have taken memory.
"""

from __future__ import annotations

import functools
import importlib
import os
import re
from types import CodeType, ModuleType
from typing import NoReturn

from oomcast.agent.virtual_gpu.stand_in_package import StandInPackage, installed_version
from oomcast.common.catalog.frameworks import VLLM_VARIABLE
from oomcast.common.errors import OomcastError
from oomcast.common.messages.text import text

NAME = "vllm"
# Each release of vLLM needs one release of torch. These are the newest that we read for each.
_BY_TORCH = {
    (2, 6): "0.8.5",
    (2, 8): "0.11.0",
    (2, 9): "0.16.0",
    (2, 10): "0.19.0",
    (2, 11): "0.26.0",
    (2, 13): "0.29.0",
    (2, 14): "0.33.0",
}


@functools.cache
def _own_version() -> str:
    stated = os.environ.get(VLLM_VARIABLE, "")
    return stated if "." in stated else installed_version(NAME)


def is_wanted() -> bool:
    """Whether the job has vLLM, or has been found to need it."""
    return bool(_own_version() or os.environ.get(VLLM_VARIABLE))


def is_assumed() -> bool:
    return not _own_version()


@functools.cache
def version() -> str:
    """The version that the job has, or else one that goes with its torch."""
    torch = numbers_of(installed_version("torch"))
    usable = [found for needed, found in _BY_TORCH.items() if needed <= torch]
    return _own_version() or (usable or [*_BY_TORCH.values()][:1])[-1]


def numbers_of(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def refuse(name: str) -> NoReturn:
    raise OomcastError(text("virtual.vllm_unmodelled", name=name))


class _Unmodelled(type):
    """The type of each name that we do not model. Its attributes are further such names."""

    def __getattr__(cls, name: str) -> object:
        if not cls.__module__.startswith(NAME):  # a library's own subclass
            raise AttributeError(name)
        return _unmodelled(f"{cls.__module__}.{cls.__name__}", name)

    def __call__(cls, *args: object, **kwargs: object) -> NoReturn:
        refuse(f"{cls.__module__}.{cls.__name__}")


@functools.cache
def _unmodelled(owner: str, name: str) -> type:
    if name.startswith("__"):
        raise AttributeError(name)
    return _Unmodelled(name, (), {"__module__": owner})


class Vllm(StandInPackage):
    def __init__(self) -> None:
        super().__init__(NAME, version)

    def has_module(self, name: str) -> bool:
        return name.partition(".")[0] == NAME

    def exec_module(self, module: ModuleType) -> None:
        importlib.import_module("torch")  # as the real one does. It switches the virtual GPU on.
        vars(module).update(
            __version__=version(), __getattr__=functools.partial(_look_up, module.__name__)
        )

    def get_code(self, name: str) -> CodeType:
        """The code of `python -m vllm.entrypoints...`, each of which starts a server."""
        return compile("from vllm.entrypoints.cli.main import main; main()", name, "exec")


def _look_up(module: str, name: str) -> object:
    """vLLM moves its names between modules, so each that we model is found in all of them."""
    from oomcast.agent.virtual_gpu.vllm import api, server

    modelled = {**api.NAMES, "main": server.main}
    return modelled[name] if name in modelled else _unmodelled(module, name)
