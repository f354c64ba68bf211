"""Lets a dry run go on as if its writes had worked, wherever no overlay in the kernel does so."""

from __future__ import annotations

import json
from pathlib import Path

from oomcast.agent.redirect import native, standard
from oomcast.agent.redirect.shadow import Shadow


def install(scratch: str) -> None:
    barrier = json.loads(Path(scratch, "barrier.json").read_bytes())
    shadow = Shadow(scratch, barrier["caches"], barrier["overlaid"])
    standard.install(shadow)
    native.install(shadow)
