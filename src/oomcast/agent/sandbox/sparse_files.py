"""Saves tensors that have no contents as holes: the file has its true size and takes no space."""

from __future__ import annotations

import io
import json
import os
from typing import Any

from oomcast.agent import patching

_addresses: set[int] = set()  # of fake storages being saved: older writers are given only these


def install() -> None:
    patching.when_imported("torch.serialization")(_patch_torch)
    patching.when_imported("safetensors.torch")(_patch_safetensors)


def _is_fake(tensor: Any) -> bool:
    from oomcast.agent.virtual_gpu.tensor.storage_info import (
        is_fake,  # it imports torch, which the job now has
    )

    return is_fake(tensor)


def _is_fake_storage(value: Any) -> bool:
    return bool(getattr(getattr(value, "info", None), "fake", False))


class _Archive:
    """torch's zip writer, passing over the bytes of fake storages."""

    def __init__(self, archive: Any) -> None:
        self._archive = archive
        _addresses.clear()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._archive, name)

    def write_record(self, name: str, data: Any, size: int) -> None:
        if not (data in _addresses if isinstance(data, int) else _is_fake_storage(data)):
            self._archive.write_record(name, data, size)
        elif hasattr(self._archive, "write_record_metadata"):
            self._archive.write_record_metadata(name, size)
        else:  # before torch 2.5 the writer cannot leave a hole
            self._archive.write_record(name, b"", 0)


class _Gapless:
    """A stream that cannot seek, such as a pipe, goes without the holes."""

    def __init__(self, stream: Any) -> None:
        self.write, self.flush = stream.write, stream.flush

    def seek(self, *_: int) -> None: ...


def _seekable(target: Any) -> Any:
    if isinstance(target, (str, os.PathLike, io.BytesIO)):
        return target
    # A temporary file wraps the real one, and so does torch.distributed.checkpoint.
    inner = getattr(target, "file", None) or getattr(target, "raw", None)
    for file in (target, inner):
        if isinstance(file, (io.BufferedWriter, io.BufferedRandom, io.FileIO)) and file.seekable():
            return file
    return _Gapless(target)


def _patch_torch(serialization: Any) -> None:
    @patching.wrap(serialization, "_open_zipfile_writer")
    def open_writer(original: Any, target: Any) -> Any:
        return original(_seekable(target))

    @patching.wrap(serialization, "location_tag")
    def meet(original: Any, storage: Any) -> Any:
        if _is_fake_storage(storage):
            _addresses.add(storage.data_ptr())
        return original(storage)

    @patching.wrap(serialization, "_save")
    def save(original: Any, value: Any, archive: Any, *args: Any, **kwargs: Any) -> None:
        original(value, _Archive(archive), *args, **kwargs)

    @patching.wrap(serialization, "_legacy_save")
    def legacy_save(original: Any, value: Any, file: Any, *args: Any) -> None:
        """That format has no room for holes, and `torch.load` reads either."""
        if not hasattr(file, "name"):  # in memory, as when a tensor is pickled
            original(value, file, *args)
            return
        with serialization._open_zipfile_writer(file) as archive:
            serialization._save(value, archive, *args, False)


def _patch_safetensors(module: Any) -> None:
    @patching.wrap(module, "save_file")
    def save_file(original: Any, tensors: Any, filename: Any, metadata: Any = None) -> None:
        dense = isinstance(tensors, dict) and all(map(_is_dense, tensors.values()))
        if dense and any(map(_is_fake, tensors.values())):
            _write_safetensors(module, tensors, os.fspath(filename), metadata)
        else:  # which also raises the library's own errors
            original(tensors, filename, metadata)


def _is_dense(value: Any) -> bool:
    return hasattr(value, "is_sparse") and not value.is_sparse and value.is_contiguous()


def _write_safetensors(module: Any, tensors: dict[str, Any], path: str, metadata: Any) -> None:
    names = {dtype: name for name, dtype in module._TYPES.items()}
    header: dict[str, Any] = {"__metadata__": metadata} if metadata else {}
    end = 0
    for key, tensor in sorted(tensors.items(), key=lambda item: -item[1].element_size()):
        start, end = end, end + tensor.numel() * tensor.element_size()
        shape = list(tensor.shape)
        header[key] = {"dtype": names[tensor.dtype], "shape": shape, "data_offsets": [start, end]}
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)
    with open(path, "wb") as file:
        base = file.write(len(encoded).to_bytes(8, "little") + encoded)
        for key, tensor in tensors.items():
            if not _is_fake(tensor):
                alone = module.save({key: tensor})
                file.seek(base + header[key]["data_offsets"][0])
                file.write(alone[8 + int.from_bytes(alone[:8], "little") :])
        file.truncate(base + end)
