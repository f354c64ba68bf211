"""Saves fake tensors as holes in sparse files, which have their true size but take no disk.

A fake tensor has no contents, so a dry run can save a checkpoint of any size, and load it again.
A buffer in memory cannot have holes, so there the large ones are left out, and marked as absent.
"""

from __future__ import annotations

import io
import json
import os
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import ModuleType
from typing import IO, TYPE_CHECKING, Any

from oomcast.agent import patching

if TYPE_CHECKING:
    import torch

LARGEST_HOLE_IN_MEMORY = 2**20
ABSENT = ".absent"  # An empty record with this suffix marks the one that was left out.


@dataclass
class _Save:
    """What is known of one call of `torch.save`."""

    in_memory: bool  # as Lightning's checkpoint is, before it becomes a file
    # Older torch gives the writer only a storage's address.
    fake_addresses: set[int] = field(default_factory=set)


_latest_save: ContextVar[_Save | None] = ContextVar("latest_save", default=None)


def install() -> None:
    patching.when_imported("torch.serialization")(_patch_torch)
    patching.when_imported("safetensors.torch")(_patch_safetensors)


def _is_fake(tensor: torch.Tensor) -> bool:
    # Imported late, because it imports torch, which a launcher's process may never need.
    from oomcast.agent.virtual_gpu.tensor.storage_info import is_fake

    return is_fake(tensor)


def _is_fake_storage(value: object) -> bool:
    return bool(getattr(getattr(value, "info", None), "fake", False))


class _Archive:
    """Wraps torch's zip writer, and skips over the bytes of fake storages."""

    def __init__(self, archive: Any, save: _Save) -> None:
        self._archive, self._save = archive, save

    def __getattr__(self, name: str) -> object:
        return getattr(self._archive, name)

    def write_record(self, name: str, data: object, size: int) -> None:
        addresses = self._save.fake_addresses
        if not (data in addresses if isinstance(data, int) else _is_fake_storage(data)):
            self._archive.write_record(name, data, size)
        elif self._can_leave_hole(size):
            self._archive.write_record_metadata(name, size)
        else:
            self._archive.write_record(name, b"", 0)
            self._archive.write_record(name + ABSENT, b"", 0)

    def _can_leave_hole(self, size: int) -> bool:
        if self._save.in_memory and size > LARGEST_HOLE_IN_MEMORY:
            return False
        return hasattr(self._archive, "write_record_metadata")  # from torch 2.5


class _Reader:
    """Wraps torch's zip reader, so that an absent storage loads as an empty one.

    The virtual GPU rebuilds a tensor that its storage cannot hold as a fake one.
    """

    def __init__(self, archive: Any) -> None:
        self._archive = archive

    def __getattr__(self, name: str) -> object:
        return getattr(self._archive, name)

    def get_storage_from_record(self, name: str, size: int, kind: type) -> object:
        absent = self._archive.has_record(name + ABSENT)
        return self._archive.get_storage_from_record(name, 0 if absent else size, kind)

    def get_record_offset(self, name: str) -> int:
        """Where a memory-mapped storage starts. An absent one starts past the end of any file."""
        absent = self._archive.has_record(name + ABSENT)
        return 2**60 if absent else int(self._archive.get_record_offset(name))


class _Unseekable:
    """Wraps a stream that cannot seek, such as a pipe, so that the holes are simply left out."""

    def __init__(self, stream: IO[bytes]) -> None:
        self.write, self.flush = stream.write, stream.flush

    def seek(self, *_: int) -> None: ...


def _seekable(target: str | os.PathLike[str] | IO[bytes]) -> object:
    """Return something that torch's zip writer can call `seek` on, to leave a hole in `target`."""
    if isinstance(target, (str, os.PathLike, io.BytesIO)):
        return target
    # A temporary file wraps the real one, and so does torch.distributed.checkpoint.
    inner = getattr(target, "file", None) or getattr(target, "raw", None)
    for file in (target, inner):
        if isinstance(file, (io.BufferedWriter, io.BufferedRandom, io.FileIO)) and file.seekable():
            return file
    return _Unseekable(target)


def _patch_torch(serialization: ModuleType) -> None:
    @patching.wrap(serialization, "_open_zipfile_writer")
    def open_writer(
        original: Callable[..., object], target: str | os.PathLike[str] | IO[bytes]
    ) -> object:
        _latest_save.set(_Save(in_memory=isinstance(target, io.BytesIO)))
        return original(_seekable(target))

    @patching.wrap(serialization, "_load")
    def load(
        original: Callable[..., object], archive: object, *args: object, **kwargs: object
    ) -> object:
        return original(_Reader(archive), *args, **kwargs)

    @patching.wrap(serialization, "location_tag")
    def location_tag(original: Callable[..., object], storage: torch.UntypedStorage) -> object:
        """Name the GPU that a storage is on, since `torch.load` puts it back there."""
        if _is_fake_storage(storage) and (save := _latest_save.get()):
            save.fake_addresses.add(storage.data_ptr())
        info = getattr(storage, "info", None)
        return f"cuda:{info.gpu}" if info and info.gpu >= 0 else original(storage)

    @patching.wrap(serialization, "_save")
    def save(
        original: Callable[..., object],
        value: object,
        archive: object,
        *args: object,
        **kwargs: object,
    ) -> None:
        known = _latest_save.get()
        original(value, _Archive(archive, known) if known else archive, *args, **kwargs)

    @patching.wrap(serialization, "_legacy_save")
    def legacy_save(
        original: Callable[..., object], value: object, file: IO[bytes], *args: object
    ) -> None:
        """Save to a file in the zip format instead, since the legacy one cannot have holes.

        `torch.load` reads either.
        """
        if not hasattr(file, "name"):  # in memory, as when a tensor is pickled
            original(value, file, *args)
            return
        with serialization._open_zipfile_writer(file) as archive:
            serialization._save(value, archive, *args, False)


def _patch_safetensors(module: ModuleType) -> None:
    @patching.wrap(module, "save_file")
    def save_file(
        original: Callable[..., object],
        tensors: dict[str, torch.Tensor],
        filename: str | os.PathLike[str],
        metadata: dict[str, str] | None = None,
    ) -> None:
        dense = isinstance(tensors, dict) and all(map(_is_dense, tensors.values()))
        if dense and any(map(_is_fake, tensors.values())):
            _write_safetensors(module, tensors, os.fspath(filename), metadata)
        else:  # which also raises the library's own errors
            original(tensors, filename, metadata)


def _is_dense(value: torch.Tensor) -> bool:
    """Whether safetensors would accept this value. The job may have passed anything."""
    return hasattr(value, "is_sparse") and not value.is_sparse and value.is_contiguous()


def _write_safetensors(
    module: ModuleType, tensors: dict[str, torch.Tensor], path: str, metadata: dict[str, str] | None
) -> None:
    """Write a safetensors file with the real tensors' bytes, and holes for the fake ones."""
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
