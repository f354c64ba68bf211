"""The layout of a launch's scratch folder. `bootstrap.py` and the agent know these names too."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

PREFIX = "oomcast-"


class Scratch:
    """The temporary folder of one launch, and the paths of the files in it."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.request = root / "request.json"
        self.capture = root / "capture.jsonl"
        self.site = root / "site"  # on the job's PYTHONPATH
        self.loaded = root / "loaded"  # mapped by every process that has the agent
        self.too_old = root / "too-old"  # the version and path of a Python that could not take it
        self.bypassed = root / "bypassed"  # a process imported torch without it
        self.barrier = root / "barrier.json"  # where the job may write without a redirect
        # A lock may not reach another machine that shares the folder, so each has its own name.
        self.lock = root / f"in-use-on-{os.uname().nodename}"  # held while the folder is needed
        self.lock_descriptor: int | None = None

    def folder(self, name: str) -> Path:
        path = self.root / name
        path.mkdir(parents=True, exist_ok=True)
        return path

    def overlaid(self) -> bool:
        """Whether the job's writes went to an overlay mount."""
        return self.barrier.exists() and bool(json.loads(self.barrier.read_text())["overlaid"])

    def overlaid_by(self, path: str) -> Path | None:
        """For a relative path in an overlay's upper layer, return the path that it stands for."""
        parts = Path(path).parts
        if parts[0] != "overlays" or parts[2:3] != ("upper",):
            return None
        return Path(os.readlink(self.root.joinpath(*parts[:2], "covered")), *parts[3:])

    def remove(self) -> None:
        shutil.rmtree(self.root, ignore_errors=True)
        for parent, names, _ in os.walk(self.root):  # overlayfs leaves folders with mode 000
            for path in (os.path.join(parent, name) for name in names):
                if not os.path.islink(path):
                    with contextlib.suppress(OSError):
                        os.chmod(path, 0o700)
        shutil.rmtree(self.root, ignore_errors=True)


@contextlib.contextmanager
def new_scratch() -> Iterator[Scratch]:
    """Make a scratch folder for the length of the block, and remove those that were abandoned."""
    _remove_abandoned()
    scratch = Scratch(Path(tempfile.mkdtemp(prefix=PREFIX)).resolve())
    try:
        with open(scratch.root / "new-lock", "wb") as lock:
            with contextlib.suppress(OSError):  # With no locks, the folder is never taken as free.
                fcntl.flock(lock, fcntl.LOCK_EX)
                os.rename(lock.name, scratch.lock)  # Only now may others try it.
                scratch.lock_descriptor = lock.fileno()
            yield scratch
    finally:
        scratch.remove()


def _remove_abandoned() -> None:
    """Remove this user's scratch folders whose every process was killed before it could."""
    for root in Path(tempfile.gettempdir()).glob(f"{PREFIX}*"):
        scratch = Scratch(root)
        with contextlib.suppress(OSError):  # It is in use, or it is not one of ours.
            if root.lstat().st_uid == os.getuid() and not root.is_symlink():
                with open(scratch.lock, "r+b") as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    scratch.remove()
