"""This module redirects a dry run's writes to its scratch folder, where no overlay does so."""

from __future__ import annotations

import json
from pathlib import Path

from oomcast.agent.sandbox import arrow_files, native_libraries, standard_library
from oomcast.agent.sandbox.copy_on_write import CopyOnWriteView


def install(scratch: str) -> None:
    """Start redirecting. The kernel's half lists the folders that need none in barrier.json."""
    barrier = json.loads(Path(scratch, "barrier.json").read_bytes())
    view = CopyOnWriteView(scratch, barrier["caches"], barrier["overlaid"])
    standard_library.install(view)
    native_libraries.install(view)
    if not barrier["overlaid"]:  # With an overlay, pyarrow's own code works and harms nothing.
        arrow_files.install()
