"""Finds a Python that has the libraries which our own jobs need."""

from __future__ import annotations

import importlib.util
import shutil
import subprocess
import sys


def python_with(*libraries: str) -> str | None:
    """Return our interpreter if it has the libraries, or else the one on PATH if that has them."""
    if all(importlib.util.find_spec(name) for name in libraries):
        return sys.executable
    python = shutil.which("python") or shutil.which("python3")
    probe = f"import importlib.util as u; raise SystemExit(not all(map(u.find_spec, {libraries})))"
    if python and subprocess.run([python, "-c", probe], capture_output=True).returncode == 0:
        return python
    return None
