"""This module redirects libraries that open files from C, C++ or Rust, and so bypass Python's `os`.

Each function that takes a path is wrapped, and is handed the location in the copy-on-write view.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar
from urllib.parse import quote, unquote

from oomcast.agent import patching
from oomcast.agent.sandbox.copy_on_write import CopyOnWriteView

T = TypeVar("T")

# What a function does with its file. BY_MODE means that its own `mode` argument says.
READ, WRITE, UPDATE, BY_MODE = "r", "w", "r+", None
_POLARS_WRITERS = ("parquet", "csv", "ipc", "ndjson")
# Per module: the function, the position and name of its path argument, and what it does there.
OPENERS: dict[str, list[tuple[str, int, str, str | None]]] = {
    "torch": [
        ("save", 1, "f", WRITE),
        ("load", 0, "f", READ),
        ("serialization.save", 1, "f", WRITE),
        ("jit.ScriptModule.save", 1, "f", WRITE),
        ("jit.RecursiveScriptModule.save", 1, "f", WRITE),
        ("jit.load", 0, "f", READ),
        ("autograd.profiler.profile.export_chrome_trace", 1, "path", WRITE),
    ],
    "safetensors": [
        ("serialize_file", 1, "filename", WRITE),
        ("safe_open", 0, "filename", READ),
    ],
    "tokenizers": [
        ("Tokenizer.save", 1, "path", WRITE),
        ("Tokenizer.from_file", 0, "path", READ),
    ],
    "sentencepiece": [("SentencePieceProcessor.LoadFromFile", 1, "arg", READ)],
    "pyarrow": [
        ("memory_map", 0, "path", BY_MODE),
        ("create_memory_map", 0, "path", WRITE),
        ("input_stream", 0, "source", READ),
        ("output_stream", 0, "source", WRITE),
        ("ipc.RecordBatchFileWriter.__init__", 1, "sink", WRITE),
        ("ipc.RecordBatchStreamWriter.__init__", 1, "sink", WRITE),
        ("ipc.RecordBatchFileReader.__init__", 1, "source", READ),
        ("ipc.RecordBatchStreamReader.__init__", 1, "source", READ),
    ],
    "pyarrow.parquet": [
        ("ParquetWriter.__init__", 1, "where", WRITE),
        ("ParquetFile.__init__", 1, "source", READ),
        ("read_table", 0, "source", READ),
    ],
    "pyarrow.feather": [("write_feather", 1, "dest", WRITE), ("read_table", 0, "source", READ)],
    "pyarrow.csv": [("write_csv", 1, "output_file", WRITE), ("read_csv", 0, "input_file", READ)],
    "pyarrow.json": [("read_json", 0, "input_file", READ)],
    "pyarrow.orc": [
        ("ORCWriter.__init__", 1, "where", WRITE),
        ("ORCFile.__init__", 1, "source", READ),
    ],
    "polars": [
        *((f"DataFrame.write_{kind}", 1, "file", WRITE) for kind in (*_POLARS_WRITERS, "json")),
        *((f"LazyFrame.sink_{kind}", 1, "path", WRITE) for kind in _POLARS_WRITERS),
        *((f"read_{kind}", 0, "source", READ) for kind in (*_POLARS_WRITERS, "json")),
        *((f"scan_{kind}", 0, "source", READ) for kind in _POLARS_WRITERS),
    ],
    "cv2": [("imwrite", 0, "filename", WRITE), ("imread", 0, "filename", READ)],
    "soundfile": [("SoundFile.__init__", 1, "file", BY_MODE)],
    "faiss": [("write_index", 1, "fname", WRITE), ("read_index", 0, "fname", READ)],
    "duckdb": [("connect", 0, "database", UPDATE)],
    "h5py": [("File.__init__", 1, "name", BY_MODE)],
    "_sqlite3": [("connect", 0, "database", UPDATE)],
}


def install(view: CopyOnWriteView) -> None:
    for name, rows in OPENERS.items():
        patching.when_imported(name)(functools.partial(_patch_all, view, rows))
    patching.when_imported("pyarrow")(functools.partial(_patch_arrow_file, view))
    patching.when_imported("lmdb")(functools.partial(_patch_lmdb, view))
    patching.when_imported("tokenizers")(functools.partial(_patch_vocabulary, view))


def _patch_all(
    view: CopyOnWriteView, rows: list[tuple[str, int, str, str | None]], module: ModuleType
) -> None:
    for target, position, keyword, mode in rows:
        *owners, name = target.split(".")
        owner: object = module
        for part in owners:
            owner = getattr(owner, part, None)
        redirected = functools.partial(_call, view, position, keyword, mode)
        patching.wrap(owner, name, optional=True)(redirected)


def _call(
    view: CopyOnWriteView,
    position: int,
    keyword: str,
    mode: str | None,
    original: Callable[..., object],
    /,
    *args: Any,
    **kwargs: Any,
) -> object:
    """Call `original` with its path argument redirected, whether positional or a keyword."""
    mode = mode or (args[position + 1] if len(args) > position + 1 else kwargs.get("mode", READ))
    mode = READ if kwargs.get("read_only") or mode is None else mode
    if len(args) > position:
        args = (*args[:position], _redirect(view, args[position], mode), *args[position + 1 :])
    elif keyword in kwargs:
        kwargs[keyword] = _redirect(view, kwargs[keyword], mode)
    return original(*args, **kwargs)


def _redirect(view: CopyOnWriteView, name: T, mode: str) -> T | str:
    """Return the location to open for `name`. A file object, URL or `:memory:` is left alone."""
    if not isinstance(name, (str, os.PathLike)):
        return name
    text = os.fsdecode(name)
    if not text or "mode=memory" in text or text.startswith((":memory:", "file::memory:")):
        return name
    if text.startswith("file:") and mode == UPDATE:  # SQLite's URIs
        location, mark, query = text.removeprefix("file:").partition("?")
        location = _redirect(view, unquote(location), READ if "mode=ro" in query else mode)
        return f"file:{quote(location)}{mark}{query}"
    if "://" in text:
        return name
    path = view.resolve(os.path.expanduser(text))  # as pyarrow and polars would
    reading = mode in ("r", "rb")
    location = view.locate(path) if reading else view.for_writing(path, keep="w" not in mode)
    if not reading and os.path.isdir(path) and not view.is_direct(path):
        location = _own_folder(view, path)  # The library will name the files in it by itself.
    return name if location == os.path.realpath(text) == path and not view.used else location


def _own_folder(view: CopyOnWriteView, path: str) -> str:
    """Return the location of the job's own version of a folder, which holds only its changes."""
    return os.path.dirname(view.prepare(f"{path}/file"))


def _patch_lmdb(view: CopyOnWriteView, lmdb: ModuleType) -> None:
    """Redirect `lmdb.open`, whose database is a folder unless it is told otherwise."""

    @patching.wrap(lmdb, "open")
    def _(original: Callable[..., object], path: str, *args: object, **kwargs: object) -> object:
        reading = bool(kwargs.get("readonly"))
        if not kwargs.get("subdir", True):
            location = _redirect(view, path, READ if reading else UPDATE)
        elif reading:
            location = os.path.dirname(_redirect(view, os.path.join(path, "data.mdb"), READ))
        else:
            os.makedirs(path, exist_ok=True)
            location = os.path.dirname(_redirect(view, os.path.join(path, "data.mdb"), UPDATE))
        # Even a reader writes to the lock file.
        return original(location, *args, **({**kwargs, "lock": False} if reading else kwargs))


def _patch_arrow_file(view: CopyOnWriteView, pyarrow: ModuleType) -> None:
    """Replace `pyarrow.OSFile` with a class whose metaclass redirects the path.

    Wrapping `__init__` is too late, since the file is opened before it. A plain function would not
    do either, because `OSFile` is also used with `isinstance`.
    """
    original = pyarrow.OSFile

    class RedirectingType(type):
        """A metaclass whose class makes real `OSFile`s, and counts them as its instances."""

        def __call__(cls, *args: object, **kwargs: object) -> object:
            return _call(view, 0, "path", BY_MODE, original, *args, **kwargs)

        def __instancecheck__(cls, value: object) -> bool:
            return isinstance(value, original)

    patching.replace(pyarrow, "OSFile", RedirectingType("OSFile", (), {}))


def _patch_vocabulary(view: CopyOnWriteView, tokenizers: ModuleType) -> None:
    """Redirect tokenizers' `Model.save`, which takes a folder and names the files in it itself."""

    @patching.wrap(tokenizers.models.Model, "save", optional=True)
    def save(
        original: Callable[..., list[str]],
        model: object,
        folder: str | os.PathLike[str],
        *args: object,
        **kwargs: object,
    ) -> list[str]:
        location = _own_folder(view, view.resolve(os.fspath(folder)))
        written = original(model, location, *args, **kwargs)
        return [os.path.join(folder, os.path.basename(name)) for name in written]
