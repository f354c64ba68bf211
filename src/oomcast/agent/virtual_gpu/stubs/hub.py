"""huggingface_hub: everything is downloaded except weights."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable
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


def install() -> None:
    if machine.compute:
        return

    @patching.when_imported("huggingface_hub._snapshot_download")
    def _(module: ModuleType) -> None:
        patching.wrap(module, "snapshot_download")(_snapshot)

    @patching.when_imported("huggingface_hub.file_download")
    def _(module: ModuleType) -> None:
        patching.wrap(module, "hf_hub_download")(_file)


def _snapshot(original: Callable[..., T], *args: object, **kwargs: Any) -> T:
    if kwargs.get("repo_type") in (None, "model"):
        ignored = kwargs.get("ignore_patterns") or []
        kwargs["ignore_patterns"] = [
            *([ignored] if isinstance(ignored, str) else ignored),
            *WEIGHTS,
        ]
    return original(*args, **kwargs)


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
    found = huggingface_hub.parse_safetensors_file_metadata(repo_id, name, **access).tensors
    path = os.path.join(tempfile.mkdtemp(), os.path.basename(filename))
    safetensors.write_header(path, {key: (info.dtype, info.shape) for key, info in found.items()})
    return path
