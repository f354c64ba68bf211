"""This module sends pyarrow's local file system through the copy-on-write view.

pyarrow's datasets list, write and delete whole folders from C++, so redirecting one path is not
enough. They do all of it through a `FileSystem` object, and here each local one is replaced by one
that calls Python's `os`, which is redirected already.
"""

from __future__ import annotations

import os
import shutil
import stat
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from oomcast.agent import patching


def install() -> None:
    patching.when_imported("pyarrow.fs")(_patch)


def _patch(fs: ModuleType) -> None:
    native, base = fs.LocalFileSystem, fs.FileSystem
    handler_type = type("LocalHandler", (_Handler, fs.FileSystemHandler), {})

    class RedirectedFileSystem(fs.PyFileSystem):  # type: ignore[name-defined]
        """Stands in for `LocalFileSystem`."""

        type_name = "local"

        def __init__(self, *, use_mmap: bool = False) -> None:
            super().__init__(handler_type(use_mmap))

        def __reduce__(self) -> tuple[object, ...]:
            return _local_file_system, (self.handler.use_mmap,)

    def from_uri(uri: object) -> tuple[object, str]:
        found, path = base.from_uri(uri)
        return RedirectedFileSystem() if isinstance(found, native) else found, path

    local = _proxy(native, RedirectedFileSystem, (native, RedirectedFileSystem))
    patching.replace(fs, "LocalFileSystem", local)
    patching.replace(fs, "FileSystem", _proxy(base, base, (base,), from_uri=staticmethod(from_uri)))


def _proxy(
    original: type, make: Callable[..., object], kinds: tuple[type, ...], **members: object
) -> type:
    """Return a class to put in place of a compiled one, whose own attributes cannot be set."""

    class ProxyType(type):
        """A metaclass whose class calls `make`, and counts objects of `kinds` as its own."""

        def __call__(cls, *args: object, **kwargs: object) -> object:
            return make(*args, **kwargs) if cls is proxy else super().__call__(*args, **kwargs)

        def __instancecheck__(cls, value: object) -> bool:
            return isinstance(value, kinds) if cls is proxy else super().__instancecheck__(value)

        def __subclasscheck__(cls, kind: type) -> bool:
            return issubclass(kind, kinds) if cls is proxy else super().__subclasscheck__(kind)

    bases = (make,) if isinstance(make, type) else ()
    proxy = ProxyType(original.__name__, bases, {"__module__": "pyarrow.fs", **members})
    return proxy


def _local_file_system(use_mmap: bool) -> object:
    import pyarrow.fs

    return pyarrow.fs.LocalFileSystem(use_mmap=use_mmap)


def _local(path: str) -> str:
    """Refuse a URI, as the native class does. That is how pyarrow tells one from a path."""
    if "://" in path or path.startswith("file:"):
        raise sys.modules["pyarrow"].ArrowInvalid(f"Expected a local path, got a URI: {path!r}")
    return path


class _Handler:
    """The methods of `pyarrow.fs.FileSystemHandler`, on this machine's files."""

    def __init__(self, use_mmap: bool) -> None:
        self.use_mmap = use_mmap

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Handler) and other.use_mmap == self.use_mmap

    def __hash__(self) -> int:
        return hash(self.use_mmap)

    def get_type_name(self) -> str:
        return "local"

    def normalize_path(self, path: str) -> str:
        return _local(path)

    def get_file_info(self, paths: list[str]) -> list[Any]:
        return [self._info(_local(path)) for path in paths]

    def _info(self, path: str) -> Any:
        fs = sys.modules["pyarrow.fs"]
        try:
            status = os.stat(path)
        except (FileNotFoundError, NotADirectoryError):
            return fs.FileInfo(path, fs.FileType.NotFound)
        if stat.S_ISDIR(status.st_mode):
            return fs.FileInfo(path, fs.FileType.Directory, mtime_ns=status.st_mtime_ns)
        return fs.FileInfo(path, fs.FileType.File, mtime_ns=status.st_mtime_ns, size=status.st_size)

    def get_file_info_selector(self, selector: Any) -> list[Any]:
        if selector.allow_not_found and not os.path.exists(selector.base_dir):
            return []
        return list(map(self._info, _listed(_local(selector.base_dir), selector.recursive)))

    def create_dir(self, path: str, recursive: bool) -> None:
        if not os.path.isdir(_local(path)):
            os.makedirs(path, exist_ok=True) if recursive else os.mkdir(path)

    def delete_dir(self, path: str) -> None:
        shutil.rmtree(_local(path))

    def delete_dir_contents(self, path: str, missing_dir_ok: bool = False) -> None:
        if missing_dir_ok and not os.path.exists(path):
            return
        for entry in list(_listed(_local(path), recursive=False)):
            is_folder = os.path.isdir(entry) and not os.path.islink(entry)
            shutil.rmtree(entry) if is_folder else os.remove(entry)

    def delete_root_dir_contents(self) -> None:
        raise sys.modules["pyarrow"].ArrowInvalid("The root folder's contents cannot be deleted")

    def delete_file(self, path: str) -> None:
        os.remove(_local(path))

    def move(self, source: str, target: str) -> None:
        os.replace(_local(source), _local(target))

    def copy_file(self, source: str, target: str) -> None:
        shutil.copyfile(_local(source), _local(target))

    def open_input_file(self, path: str) -> object:
        """Open a file natively. `native_libraries` has redirected both ways of doing so."""
        pyarrow = sys.modules["pyarrow"]
        return (pyarrow.memory_map if self.use_mmap else pyarrow.OSFile)(_local(path), "r")

    open_input_stream = open_input_file

    def open_output_stream(self, path: str, metadata: object) -> object:
        return sys.modules["pyarrow"].OSFile(_local(path), "w")

    def open_append_stream(self, path: str, metadata: object) -> object:
        return sys.modules["pyarrow"].PythonFile(open(_local(path), "ab"), "w")


def _listed(folder: str, recursive: bool) -> Iterator[str]:
    for name in os.listdir(folder):
        path = os.path.join(folder, name)
        yield path
        if recursive and os.path.isdir(path):
            yield from _listed(path, recursive)
