"""The hubs of Hugging Face, ModelScope and openMind: everything is downloaded except weights."""

from __future__ import annotations

import inspect
import os
import re
import tempfile
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, TypeVar

from oomcast.agent import patching
from oomcast.agent.virtual_gpu.machine import machine
from oomcast.agent.virtual_gpu.stubs import safetensors

T = TypeVar("T")

# The files that a download of a whole model leaves out.
WEIGHTS = (
    "*.safetensors", "*.safetensors.index.json", "*.bin", "*.bin.index.json", "*.pt", "*.pth",
    "*.ckpt", "*.gguf", "*.h5", "*.msgpack", "*.onnx", "*.onnx_data", "*.ot", "*.tflite",
)  # fmt: skip
# The modules that define a `snapshot_download`. ms-swift uses ModelScope's by default.
_SNAPSHOT_MODULES = (
    "huggingface_hub._snapshot_download",
    "modelscope.hub.snapshot_download",
    "modelscope_hub.compat.snapshot_download",
    "openmind_hub.plugins.openmind._snapshot_download",
)


def install() -> None:
    if machine.compute:
        return

    for name in _SNAPSHOT_MODULES:
        patching.when_imported(name)(_patch_snapshot)

    @patching.when_imported("huggingface_hub.file_download")
    def _(module: ModuleType) -> None:
        patching.wrap(module, "hf_hub_download")(_file)


def _patch_snapshot(module: ModuleType) -> None:
    patching.wrap(module, "snapshot_download")(_snapshot)


def _snapshot(original: Callable[..., T], *args: object, **kwargs: object) -> T:
    """Download a repository. If it is a model's, leave its weights out."""
    signature = inspect.signature(original)
    call = signature.bind(*args, **kwargs)
    given = call.arguments
    if given.get("repo_type") in (None, "model"):
        older = _patterns(given.get("ignore_file_pattern"))  # ModelScope's other name for them
        if "ignore_patterns" in signature.parameters:
            given["ignore_patterns"] = [
                *(_patterns(given.get("ignore_patterns")) or older),
                *WEIGHTS,
            ]
        else:  # In its older releases, these are regular expressions.
            given["ignore_file_pattern"] = [*older, *(f"{re.escape(p[1:])}$" for p in WEIGHTS)]
    return original(*call.args, **call.kwargs)


def _patterns(given: str | Sequence[str] | None) -> list[str]:
    return [given] if isinstance(given, str) else list(given or ())


def _file(original: Callable[..., str], repo_id: str, filename: str, **kwargs: Any) -> str:
    """Download one file. Of a safetensors file, such as an adapter, fetch only the header.

    The header comes by a ranged request, and is kept out of the Hub's cache.
    """
    if not filename.endswith(".safetensors") or kwargs.get("repo_type") not in (None, "model"):
        return original(repo_id, filename, **kwargs)
    try:
        return original(repo_id, filename, **{**kwargs, "local_files_only": True})
    except (OSError, ValueError):
        if kwargs.get("local_files_only"):
            raise
    import huggingface_hub

    name = "/".join(filter(None, (kwargs.get("subfolder"), filename)))
    access = {key: kwargs.get(key) for key in ("revision", "token")}
    api = huggingface_hub.HfApi(endpoint=kwargs.get("endpoint"))
    found = api.parse_safetensors_file_metadata(repo_id, name, **access).tensors
    path = os.path.join(tempfile.mkdtemp(), os.path.basename(filename))
    safetensors.write_header(path, {key: (info.dtype, info.shape) for key, info in found.items()})
    return path
