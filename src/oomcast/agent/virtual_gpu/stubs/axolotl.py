"""axolotl: it packs a dataset 17 times to learn its length, and does so at every evaluation."""

from __future__ import annotations

import gc
import types
from typing import Any

from oomcast.agent import patching


def install() -> None:
    @patching.when_imported("axolotl.utils.samplers.multipack")
    def _(module: Any) -> None:
        patching.wrap(module, "pack_parallel", optional=True)(_pack_here)
        if hasattr(module, "gc"):
            _collect_once(module)


def _pack_here(original: Any, *args: Any, **kwargs: Any) -> Any:
    """The bins are the same. Each new pool of workers would compile the packer again."""
    if "num_processes" in kwargs:
        kwargs["num_processes"] = 1
    return original(*args, **kwargs)


def _collect_once(module: Any) -> None:
    """Each packing ends by collecting garbage. Nothing happens on the GPU between them."""
    ours = types.SimpleNamespace(collect=gc.collect)
    patching.replace(module, "gc", ours)

    @patching.wrap(module.MultipackBatchSampler, "__len__")
    def _(original: Any, sampler: Any) -> Any:
        asked = []
        ours.collect = lambda: asked.append(True)
        try:
            return original(sampler)
        finally:
            ours.collect = gc.collect
            if asked:
                gc.collect()
