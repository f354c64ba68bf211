"""Redirects libraries that open files from C, C++ or Rust, by handing them the copies' paths."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any
from urllib.parse import quote, unquote

from oomcast.agent import patching
from oomcast.agent.sandbox.copy_on_write import CopyOnWriteView

READ, WRITE, UPDATE, BY_MODE = "r", "w", "r+", None
# Per module: the function, the position and name of its path argument, and what it does there.
OPENERS: dict[str, list[tuple[str, int, str, str | None]]] = {
    "torch": [
        ("save", 1, "f", WRITE),
        ("load", 0, "f", READ),
        ("serialization.save", 1, "f", WRITE),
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
    "h5py": [("File.__init__", 1, "name", BY_MODE)],
    "_sqlite3": [("connect", 0, "database", UPDATE)],
}


def install(view: CopyOnWriteView) -> None:
    for name, rows in OPENERS.items():
        patching.when_imported(name)(functools.partial(_patch_all, view, rows))
    patching.when_imported("pyarrow")(functools.partial(_patch_arrow_file, view))
    patching.when_imported("tokenizers")(functools.partial(_patch_vocabulary, view))


def _patch_all(
    view: CopyOnWriteView, rows: list[tuple[str, int, str, str | None]], module: Any
) -> None:
    for target, position, keyword, mode in rows:
        *owners, name = target.split(".")
        owner = functools.reduce(lambda found, part: getattr(found, part, None), owners, module)
        diverted = functools.partial(_call, view, position, keyword, mode)
        patching.wrap(owner, name, optional=True)(diverted)


def _call(
    view: CopyOnWriteView,
    position: int,
    keyword: str,
    mode: str | None,
    original: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    mode = mode or (args[position + 1] if len(args) > position + 1 else kwargs.get("mode", READ))
    if len(args) > position:
        args = (*args[:position], _divert(view, args[position], mode), *args[position + 1 :])
    elif keyword in kwargs:
        kwargs[keyword] = _divert(view, kwargs[keyword], mode)
    return original(*args, **kwargs)


def _divert(view: CopyOnWriteView, name: Any, mode: str) -> Any:
    if not isinstance(name, (str, os.PathLike)):
        return name
    text = os.fsdecode(name)
    if text in ("", ":memory:") or "mode=memory" in text or text.startswith("file::memory:"):
        return name
    if text.startswith("file:") and mode == UPDATE:  # SQLite's URIs
        location, mark, query = text.removeprefix("file:").partition("?")
        location = _divert(view, unquote(location), READ if "mode=ro" in query else mode)
        return f"file:{quote(location)}{mark}{query}"
    if "://" in text:
        return name
    path = view.resolve(text)
    reading = mode in ("r", "rb")
    location = view.locate(path) if reading else view.for_writing(path, keep="w" not in mode)
    return name if location == os.path.realpath(text) == path and not view.used else location


def _patch_arrow_file(view: CopyOnWriteView, pyarrow: Any) -> None:
    """`OSFile` opens its file before `__init__`, and is also used with `isinstance`."""
    original = pyarrow.OSFile

    class Kind(type):
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            return _call(view, 0, "path", BY_MODE, original, *args, **kwargs)

        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(value, original)

    patching.replace(pyarrow, "OSFile", Kind("OSFile", (), {}))


def _patch_vocabulary(view: CopyOnWriteView, tokenizers: Any) -> None:
    """`Model.save` chooses the names of its files, in a folder that it is given."""

    @patching.wrap(tokenizers.models.Model, "save", optional=True)
    def save(original: Any, model: Any, folder: Any, *args: Any, **kwargs: Any) -> list[str]:
        location = os.path.dirname(view.prepare(f"{view.resolve(os.fspath(folder))}/vocab"))
        written = original(model, location, *args, **kwargs)
        return [os.path.join(folder, os.path.basename(name)) for name in written]
