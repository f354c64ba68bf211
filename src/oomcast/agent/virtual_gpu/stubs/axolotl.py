"""axolotl: speeds up its sample packing, without changing the result.

It packs a dataset 17 times to learn its length, and does so again at every evaluation.
"""

from __future__ import annotations

import gc
import types
from collections.abc import Callable
from typing import TypeVar

from oomcast.agent import patching

T = TypeVar("T")


def install() -> None:
    @patching.when_imported("axolotl.utils.samplers.multipack")
    def _(module: types.ModuleType) -> None:
        patching.wrap(module, "pack_parallel", optional=True)(_pack_in_this_process)
        if hasattr(module, "gc"):
            _collect_once(module)


def _pack_in_this_process(original: Callable[..., T], *args: object, **kwargs: object) -> T:
    """Pack with no pool of workers, each of which would compile the packer again."""
    if "num_processes" in kwargs:
        kwargs["num_processes"] = 1
    return original(*args, **kwargs)


def _collect_once(module: types.ModuleType) -> None:
    """Collect garbage once after all the packings, and not after each.

    Nothing happens on the GPU between them, so its memory is the same.
    """
    ours = types.SimpleNamespace(collect=gc.collect)
    patching.replace(module, "gc", ours)

    @patching.wrap(module.MultipackBatchSampler, "__len__")
    def _(original: Callable[..., T], sampler: object) -> T:
        asked = []
        ours.collect = lambda: asked.append(True)
        try:
            return original(sampler)
        finally:
            ours.collect = gc.collect
            if asked:
                gc.collect()
