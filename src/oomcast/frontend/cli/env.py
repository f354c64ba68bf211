"""The command `oomcast env`, which describes this machine for a bug report."""

from __future__ import annotations

import os
import platform
import shutil
import sys
from importlib import metadata

from oomcast import __version__
from oomcast.common.allocator import core
from oomcast.common.catalog.frameworks import PACKAGED_FRAMEWORKS
from oomcast.common.messages.text import format_size, text
from oomcast.frontend.cli import options
from oomcast.frontend.launch import barrier_warning
from oomcast.frontend.plan.local_gpus import local_gpus, local_ram
from oomcast.frontend.report.redact import redact
from oomcast.frontend.report.terminal import clean

PACKAGES = (
    *("torch", "transformers", "accelerate", "peft", "datasets"),
    *("deepspeed", "bitsandbytes", "liger-kernel", "flash-attn"),
    *(framework.distribution for framework in PACKAGED_FRAMEWORKS),
)
VARIABLES = ("OOMCAST_", "PYTORCH_", "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUBLAS_")


def command(json: options.Json = None, lang: options.Lang = "") -> None:
    """Print the versions and settings that a bug report needs, with no home folders or tokens."""
    options.check_outputs(json)
    facts = _facts()
    options.write_json(json, facts)
    if json == options.STANDARD_OUTPUT:
        return
    for name, value in facts.items():
        parts = [f"{k} {v}" for k, v in value.items()] if isinstance(value, dict) else value
        if isinstance(value, bool):
            parts = text("env.yes" if value else "env.no")
        print(clean(text(f"env.{name}", value=parts or text("env.none")).render(lang)))


def _facts() -> dict[str, object]:
    chosen = sorted(name for name in os.environ if name.startswith(VARIABLES))
    return {
        "oomcast": __version__,
        "python": redact(f"{platform.python_version()} ({sys.executable})"),
        "python_on_path": redact(shutil.which("python") or ""),
        "system": platform.platform(),
        "ram": format_size(local_ram()) if hasattr(os, "sysconf") else "",
        "gpus": [
            f"{gpu_spec.name} ({format_size(gpu_spec.capacity)})" for gpu_spec in local_gpus()
        ],
        "packages": {name: version for name in PACKAGES if (version := _version(name))},
        "compiled_allocator": not core.__file__.endswith(".py"),
        "kernel_barrier": barrier_warning() is None,
        "variables": [redact(f"{name}={os.environ[name]}") for name in chosen],
    }


def _version(package: str) -> str | None:
    """Return a package's version without importing it, since the import may be what fails."""
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
