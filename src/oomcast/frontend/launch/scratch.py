"""The layout of a launch's scratch folder. `bootstrap.py` and the agent know these names too."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
from pathlib import Path


class Scratch:
    """The temporary folder of one launch, and the paths of the files in it."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.request = root / "request.json"
        self.site = root / "site"  # on the job's PYTHONPATH
        self.loaded = root / "loaded"  # mapped by every process that has the agent
        self.too_old = root / "too-old"  # the version of a Python that could not take it
        self.bypassed = root / "bypassed"  # a process imported torch without it
        self.barrier = root / "barrier.json"  # where the job may write without a redirect

    def folder(self, name: str) -> Path:
        path = self.root / name
        path.mkdir(parents=True, exist_ok=True)
        return path

    def overlaid(self) -> bool:
        """Whether the job's writes went to an overlay mount."""
        return self.barrier.exists() and bool(json.loads(self.barrier.read_text())["overlaid"])

    def remove(self) -> None:
        shutil.rmtree(self.root, ignore_errors=True)
        for parent, names, _ in os.walk(self.root):  # overlayfs leaves folders with mode 000
            for path in (os.path.join(parent, name) for name in names):
                if not os.path.islink(path):
                    with contextlib.suppress(OSError):
                        os.chmod(path, 0o700)
        shutil.rmtree(self.root, ignore_errors=True)
