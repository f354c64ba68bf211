"""What our process asks of the agent. It is passed as a JSON file that `OOMCAST_REQUEST` names."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from oomcast.common.capture.changes import Revisit
from oomcast.common.capture.codec import decode
from oomcast.common.catalog.gpus import GpuSpec
from oomcast.common.terms import Language, Mode

VARIABLE = "OOMCAST_REQUEST"


@dataclass
class Request:
    """The options of one launch, which every process of the job reads when it starts."""

    mode: Mode = "plan"
    capture: str = ""  # the file that the agent appends to
    scratch: str = ""  # where a dry run's writes go
    gpu_spec: GpuSpec | None = None  # the virtual GPU; None means the machine's real ones
    gpus: int | None = None  # None leaves the count to the launcher or CUDA_VISIBLE_DEVICES
    memory_limit: int | None = None  # the most that PyTorch may reserve on each GPU
    compute: bool = False  # the virtual GPU does real arithmetic, on the CPU
    guard: bool = False
    guard_options: dict[str, Any] = field(default_factory=dict)
    overrides: dict[str, Any] = field(default_factory=dict)
    time_budget: float = 120.0  # seconds for walking the data and executing steps
    # A fix's forecast gets more time, until it has got as far as the one that failed.
    cover_step: int = 0  # the step that it must cover
    read_step: int = 0  # the step whose batches it must at least have read ahead
    alike_layers: dict[str, list[list[int]]] = field(default_factory=dict)  # see `AlikeLayers`
    installs_flash_attn: bool = False  # the fix says to install it, or to upgrade an old one
    screen: bool = False  # judge on the worst batches alone, without replaying every step
    every_step: bool = False  # execute each step, and replay none from a template
    follows_recovery: bool = True  # forecast what a job does about an OOM error that it catches
    revisit: Revisit = field(default_factory=Revisit)  # what earlier launches found to look at
    reported_torch: str = ""  # the job's own version, where a newer torch stands in for it
    standby: bool = False  # keep a copy of the process, from which the trials of fixes can start
    tries_expandable: bool = False  # replay a run that fails with expandable segments too
    notebook: bool = False  # the job is a notebook, whose installs are skipped
    language: Language = "en"  # of every sentence that the job prints

    @classmethod
    def from_environment(cls) -> Request | None:
        """Read this process's request. None if oomcast did not launch it."""
        path = os.environ.get(VARIABLE)
        return decode(cls, json.loads(Path(path).read_bytes())) if path else None
