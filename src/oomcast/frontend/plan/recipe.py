"""The job that `plan --model` forecasts: the options for our own recipe, checked."""

from __future__ import annotations

import dataclasses
import importlib.util
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from typing import Any

from oomcast.common.catalog.frameworks import as_flags
from oomcast.common.catalog.gpus import GpuSpec
from oomcast.common.catalog.models import find_model, nearest_models
from oomcast.common.errors import InputError
from oomcast.common.messages.text import text
from oomcast.frontend.plan.settings import ALIASES, checked

PARALLELISM = ("ddp", "fsdp", "zero1", "zero2", "zero3")
_LIBRARIES = ("torch", "transformers", "accelerate", "peft")


@dataclass
class Recipe:
    """None leaves an option to the recipe."""

    model: str
    batch: int | None = None
    accumulation: int | None = None
    length: int | None = None
    lora: int | None = None
    quantize: str | None = None
    precision: str | None = None
    dtype: str | None = None
    optimizer: str | None = None
    attention: str | None = None
    checkpointing: bool | None = None
    liger: bool | None = None
    parallel: str | None = None
    offload: str | None = None
    padded: bool | None = None

    def words(self) -> list[str]:
        """As `oomcast plan` and the recipe both take them."""
        given = {
            name: value for name, value in dataclasses.asdict(self).items() if value is not None
        }
        return as_flags({name: _checked(name, value) for name, value in given.items()}, "switches")

    def command(self, gpu_spec: GpuSpec, gpus: int) -> list[str]:
        _check_model(self.model)
        if self.quantize and not self.lora:
            raise InputError(text("question.quantize_alone"))
        if self.offload and not (self.parallel or "zero").startswith("zero"):
            raise InputError(text("question.offload_alone"))
        words = self.words()
        if self.precision is None and gpu_spec.capability < (8, 0):
            words += ["--precision", "fp16"]
        launcher = ["-m", "torch.distributed.run", "--nproc_per_node", str(gpus)]
        launched = gpus > 1 or self.parallel or self.offload
        return [
            _python(),
            *(launcher if launched else []),
            "-m",
            "oomcast.recipes.finetune",
            *words,
        ]


def _checked(name: str, value: Any) -> Any:
    if name == "parallel" and value not in PARALLELISM:
        known = list(PARALLELISM)
        raise InputError(text("question.set_choice", key=name, value=value, known=known))
    if name == "precision" and value in ("fp32", "float32"):
        return "fp32"
    if name == "quantize":
        return checked("quantization", int(value) if value in ("4", "8") else value)
    return value if name == "model" else checked(ALIASES.get(name, name), value)


def _check_model(name: str) -> None:
    if os.path.isdir(name):
        if not os.path.isfile(os.path.join(name, "config.json")):
            raise InputError(text("question.no_config", path=name))
    elif name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise InputError(text("question.no_folder", path=name))
    elif "/" not in name and not find_model(name, exact=True) and (near := nearest_models(name)):
        raise InputError(text("question.model_nearest", name=name, nearest=near))


def _python() -> str:
    """Ours if it has the libraries, else the one on PATH if that has."""
    if all(importlib.util.find_spec(name) for name in _LIBRARIES):
        return sys.executable
    probe = f"import importlib.util as u; raise SystemExit(not all(map(u.find_spec, {_LIBRARIES})))"
    python = shutil.which("python")
    if python and subprocess.run([python, "-c", probe], capture_output=True).returncode == 0:
        return python
    raise InputError(text("question.no_recipes"))
