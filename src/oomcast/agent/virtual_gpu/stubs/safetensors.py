"""safetensors: only a file's header is read, and its weights are fake."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Mapping
from typing import Any

import torch

from oomcast.agent import patching
from oomcast.agent.virtual_gpu.machine import machine
from oomcast.agent.virtual_gpu.tensor import storage_info
from oomcast.agent.virtual_gpu.tensor.storage_info import Layout
from oomcast.agent.virtual_gpu.thread_state import HOST

LARGEST_HEADER = 10**8  # the format's own limit
MARK = "oomcast"  # in the metadata of a file that has nothing but a header
_NAMES = {
    "F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16", "I64": "int64",
    "I32": "int32", "I16": "int16", "I8": "int8", "U8": "uint8", "BOOL": "bool",
    "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2",
}  # fmt: skip
DTYPES = {code: getattr(torch, name) for code, name in _NAMES.items()}
CODES = {dtype: code for code, dtype in DTYPES.items()}


def install() -> None:
    if machine.compute:
        patching.when_imported("safetensors")(lambda m: patching.wrap(m, "safe_open")(_on_host))
    else:
        patching.when_imported("safetensors")(lambda m: patching.wrap(m, "safe_open")(_open))


def read_header(path: Any) -> dict[str, Any]:
    with open(path, "rb") as file:
        size = int.from_bytes(file.read(8), "little")
        if size > LARGEST_HEADER:
            raise ValueError(f"{path} is not a safetensors file")
        return dict(json.loads(file.read(size)))


def write_header(path: str, tensors: Mapping[str, tuple[str, Any]]) -> None:
    """`tensors` gives each name a dtype's code and a shape."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt", MARK: "header"}}
    header |= {
        name: {"dtype": code, "shape": list(shape)} for name, (code, shape) in tensors.items()
    }
    encoded = json.dumps(header).encode()
    with open(path, "wb") as file:
        file.write(len(encoded).to_bytes(8, "little") + encoded)


def _open(original: Any, filename: Any, framework: str, device: Any = "cpu", **options: Any) -> Any:
    if framework not in ("pt", "torch", "pytorch"):
        return original(filename, framework, device, **options)
    return _File(os.fspath(filename), device, lambda: original(filename, "pt", "cpu"))


def _on_host(original: Any, filename: Any, framework: str, device: Any = "cpu", **rest: Any) -> Any:
    if str(device) == "cpu":
        return original(filename, framework, device, **rest)
    return _open(original, filename, framework, device)


class _File:
    def __init__(self, path: str, device: Any, open_really: Any) -> None:
        self._header = read_header(path)
        self._metadata = self._header.pop("__metadata__", None)
        self._device, self._open_really = device, open_really

    def __enter__(self) -> _File:
        return self

    def __exit__(self, *error: Any) -> None: ...

    def keys(self) -> list[str]:
        return sorted(self._header)

    def offset_keys(self) -> list[str]:
        return list(self._header)

    def metadata(self) -> Any:
        return self._metadata

    def get_slice(self, name: str) -> _Slice:
        return _Slice(self, name, self._header[name])

    def get_tensor(self, name: str) -> Any:
        return self.get_slice(name)[...]

    def get_tensors(self) -> dict[str, Any]:
        return {name: self.get_tensor(name) for name in self._header}

    def read(self, name: str, index: Any) -> Any:
        dtype, shape = DTYPES[self._header[name]["dtype"]], self._header[name]["shape"]
        packed = dtype.itemsize <= 4 and dtype is not torch.bool and math.prod(shape) > 4096
        weight = dtype.is_floating_point or packed  # the rest may be token ids, or settings
        if MARK in (self._metadata or {}) or (weight and not machine.compute):
            tensor = storage_info.make(Layout.dense(shape, dtype), HOST, "load")
        else:
            tensor = self._open_really().get_tensor(name)
        return (tensor if index is ... else tensor[index]).to(self._device)


class _Slice:
    def __init__(self, file: _File, name: str, entry: dict[str, Any]) -> None:
        self._file, self._name, self._entry = file, name, entry

    def get_shape(self) -> list[int]:
        return list(self._entry["shape"])

    def get_dtype(self) -> str:
        return str(self._entry["dtype"])

    def __getitem__(self, index: Any) -> Any:
        return self._file.read(self._name, index)
