"""safetensors: only a file's header is read, and the weights that it lists are fake."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any

import torch
from torch.types import Device

from oomcast.agent import patching
from oomcast.agent.virtual_gpu.machine import machine
from oomcast.agent.virtual_gpu.tensor import storage_info
from oomcast.agent.virtual_gpu.tensor.storage_info import Layout
from oomcast.agent.virtual_gpu.thread_state import HOST

MAX_HEADER_BYTES = 10**8  # the format's own limit
MARK = "oomcast"  # This key in the metadata marks a file of ours that has nothing but a header.
MAX_REAL_INTEGERS = 4096  # A larger tensor of narrow integers is taken for quantized weights.
_NAMES = {
    "F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16", "I64": "int64",
    "I32": "int32", "I16": "int16", "I8": "int8", "U8": "uint8", "BOOL": "bool",
    "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2",
}  # fmt: skip
DTYPES = {code: getattr(torch, name) for code, name in _NAMES.items()}
CODES = {dtype: code for code, dtype in DTYPES.items()}


def install() -> None:
    @patching.when_imported("safetensors")
    def _(module: ModuleType) -> None:
        patching.wrap(module, "safe_open")(_on_host if machine.compute else _open)


def read_header(path: str) -> dict[str, Any]:
    """Each tensor's entry in a file, by name, and the file's `__metadata__`."""
    with open(path, "rb") as file:
        size = int.from_bytes(file.read(8), "little")
        if size > MAX_HEADER_BYTES:
            raise ValueError(f"{path} is not a safetensors file")
        return dict(json.loads(file.read(size)))


def write_header(path: str, tensors: Mapping[str, tuple[str, Sequence[int]]]) -> None:
    """Write a file that has a header and no data. `tensors` has each one's dtype code and shape."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt", MARK: "header"}}
    header |= {
        name: {"dtype": code, "shape": list(shape)} for name, (code, shape) in tensors.items()
    }
    encoded = json.dumps(header).encode()
    with open(path, "wb") as file:
        file.write(len(encoded).to_bytes(8, "little") + encoded)


def _open(
    original: Callable[..., Any],
    filename: str | os.PathLike[str],
    framework: str,
    device: Device = "cpu",
    **options: object,
) -> object:
    """`safe_open`, giving our `_File` for PyTorch's tensors."""
    if framework not in ("pt", "torch", "pytorch"):
        return original(filename, framework, device, **options)
    return _File(os.fspath(filename), device, lambda: original(filename, "pt", "cpu"))


def _on_host(
    original: Callable[..., object],
    filename: str | os.PathLike[str],
    framework: str,
    device: Device = "cpu",
    **rest: object,
) -> object:
    """`safe_open` in compute mode, where the library can read only to the CPU by itself."""
    if str(device) == "cpu":
        return original(filename, framework, device, **rest)
    return _open(original, filename, framework, device)


class _File:
    """Stands in for an open safetensors file. It opens the real one only for values that matter."""

    def __init__(self, path: str, device: Device, open_really: Callable[[], Any]) -> None:
        self._header = read_header(path)
        self._metadata = self._header.pop("__metadata__", None)
        self._device, self._open_really = device, open_really

    def __enter__(self) -> _File:
        return self

    def __exit__(self, *error: object) -> None: ...

    def keys(self) -> list[str]:
        return sorted(self._header)

    def offset_keys(self) -> list[str]:
        return list(self._header)

    def metadata(self) -> object:
        return self._metadata

    def get_slice(self, name: str) -> _Slice:
        return _Slice(self, name, self._header[name])

    def get_tensor(self, name: str) -> torch.Tensor:
        return self.get_slice(name)[...]

    def get_tensors(self) -> dict[str, torch.Tensor]:
        return {name: self.get_tensor(name) for name in self._header}

    def read(self, name: str, index: Any) -> torch.Tensor:
        """One tensor, or the part of it at `index`, on the file's device."""
        dtype, shape = DTYPES[self._header[name]["dtype"]], self._header[name]["shape"]
        narrow = dtype.itemsize <= 4 and dtype is not torch.bool
        packed = narrow and math.prod(shape) > MAX_REAL_INTEGERS
        weight = dtype.is_floating_point or packed  # the rest may be token ids, or settings
        if MARK in (self._metadata or {}) or (weight and not machine.compute):
            tensor = storage_info.make(Layout.dense(shape, dtype), HOST, "load")
        else:
            tensor = self._open_really().get_tensor(name)
        return (tensor if index is ... else tensor[index]).to(self._device)


class _Slice:
    """Stands in for a tensor of the file that has not been read yet."""

    def __init__(self, file: _File, name: str, entry: dict[str, Any]) -> None:
        self._file, self._name, self._entry = file, name, entry

    def get_shape(self) -> list[int]:
        return list(self._entry["shape"])

    def get_dtype(self) -> str:
        return str(self._entry["dtype"])

    def __getitem__(self, index: object) -> torch.Tensor:
        return self._file.read(self._name, index)
