"""Starts the trials of fixes from a copy of the first dry run, which has already done its imports.

A trial starts from the copy only if it differs in nothing that the job had read by then, and if the
job's files can be put back as they were. Any other is launched afresh. `agent/standby.py` makes the
copy.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import stat
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from oomcast.common import debug
from oomcast.common.capture import standby
from oomcast.common.capture.codec import decode, dumps
from oomcast.common.capture.request import Request
from oomcast.common.capture.standby import Copy, Listing, Trial
from oomcast.common.catalog.gpus import GpuSpec
from oomcast.frontend.launch.scratch import Scratch, new_scratch

if TYPE_CHECKING:
    from oomcast.frontend.launch.dry_run import Supervisor

# The agent reads these fields of its request only after the copy is made.
_READ_LATE = (
    "overrides", "guard", "screen", "cover_step", "read_step", "follows_recovery",
    "revisit", "alike_layers",
)  # fmt: skip
_OF_THE_LAUNCH = ("capture", "scratch", "standby")
_READ_EARLY = ("zero", "offload", "engine_")  # overrides whose patches must precede the imports
ALLOCATOR_VARIABLE = "PYTORCH_CUDA_ALLOC_CONF"


class Launch(NamedTuple):
    """All that decides what a dry run does."""

    command: list[str]
    request: Request
    variables: Mapping[str, str]
    folder: Path


class _Held(NamedTuple):
    launch: Launch
    supervisor: Supervisor
    scratch: Scratch
    copy: Copy
    records: list[bytes]  # the lines that the job had written to its capture


class Standby:
    """Holds the copy of one job's process, with its supervisor and its scratch folder."""

    def __init__(self) -> None:
        self.held: _Held | None = None
        self._owned = contextlib.ExitStack()

    def close(self) -> None:
        """End the copy, if there is one. Every later trial is launched afresh."""
        self.held = None
        self._owned.close()

    @contextlib.contextmanager
    def new_scratch(self) -> Iterator[Scratch]:
        """Make a scratch folder for the block. It stays if a copy is left there."""
        with contextlib.ExitStack() as stack:
            scratch = stack.enter_context(new_scratch())
            try:
                yield scratch
            finally:
                if self.held and self.held.scratch is scratch:
                    self._owned.enter_context(stack.pop_all())
                    self._owned.callback(self.held.supervisor.stop)

    def hold(self, launch: Launch, supervisor: Supervisor, scratch: Scratch) -> None:
        """Take over the supervisor of a launch that has ended, and has left a copy waiting."""
        copy = decode(Copy, json.loads((scratch.root / standby.COPY).read_bytes()))
        lines = scratch.capture.read_bytes()[: copy.capture_bytes].splitlines(keepends=True)
        self.held = _Held(launch, supervisor, scratch, copy, lines[2:])  # after header and start

    def prepare(self, launch: Launch) -> bool:
        """Get the copy ready to go on as this launch. Returns False if it cannot."""
        trial = self.held and _as_trial(launch, self.held.launch, self.held.copy)
        if self.held is None or trial is None:
            return False
        if any(json.loads(line).get("record") == "Work" for line in self.held.records):
            return False  # Another process of the command had used the GPU, without the change.
        try:
            _put_files_back(self.held.scratch, self.held.copy.files)
        except OSError as error:
            debug.log("schedule", f"each further fix will start the job afresh: {error}")
            self.close()
            return False
        (self.held.scratch.root / standby.TRIAL).write_text(dumps(trial))
        return True


def _as_trial(launch: Launch, first: Launch, copy: Copy) -> Trial | None:
    """Return how a launch differs from the first. None if the job had read any of that."""
    request, same = launch.request, {name: getattr(first.request, name) for name in _READ_LATE}
    same |= {name: getattr(first.request, name) for name in _OF_THE_LAUNCH}
    if not copy.knows_gpu and _kind(request.gpu_spec) == _kind(first.request.gpu_spec):
        same |= {"gpu_spec": first.request.gpu_spec, "memory_limit": first.request.memory_limit}
    if dataclasses.replace(request, **same) != first.request or launch.folder != first.folder:
        return None
    if any(key.startswith(_READ_EARLY) for key in request.overrides):
        return None
    changed = dict(launch.variables.items() - first.variables.items())
    if changed.keys() - {ALLOCATOR_VARIABLE} or first.variables.keys() - launch.variables.keys():
        return None
    if request.guard < first.request.guard or request.revisit.raises_oom:
        return None
    if copy.sets_allocator and (changed or request.guard != first.request.guard):
        return None
    if launch.command == first.command:
        return Trial(None, changed)
    read = len(first.command) - (copy.unread_words or 0)
    if copy.unread_words is None or launch.command[:read] != first.command[:read]:
        return None
    return Trial(launch.command[read:], changed)


def _kind(gpu_spec: GpuSpec | None) -> tuple[str, bool] | None:
    """What the virtual GPU's set-up reads of a GPU: its maker, and whether it has flash-attn."""
    return (gpu_spec.vendor, gpu_spec.capability >= (8, 0)) if gpu_spec else None


def _put_files_back(scratch: Scratch, before: Listing) -> None:
    """Delete what the job has made since it was copied. Raise `OSError` if it has done more.

    Otherwise a trial could resume from the checkpoint of the one before.
    """
    waiting = int((scratch.root / standby.WAITING).read_text())
    now = standby.list_files(str(scratch.root))
    # Some libraries make a temporary folder as they are imported, and remove it at the exit.
    kept = (path for path in before if path in now or not path.startswith("tmp/"))
    if changed := next((path for path in kept if now.get(path) != before[path]), None):
        raise OSError(f"the job has changed {changed}")
    for path in reversed([path for path in now if path not in before]):
        ours = scratch.root / path
        real = scratch.overlaid_by(path)
        if real and os.path.lexists(real):
            # A folder is copied up as soon as anything is made in it.
            seen = Path(f"/proc/{waiting}/root{real}")
            if now[path] or not _is_as_it_was(seen, real):
                raise OSError(f"the job has changed {real}")
        else:  # An overlay can be changed only through itself, and that is the copy's root.
            place = Path(f"/proc/{waiting}/root{real}") if real else ours
            place.unlink() if now[path] else place.rmdir()


def _is_as_it_was(seen: Path, real: Path) -> bool:
    """Whether the job sees a folder with all that the real one holds."""
    is_folder = stat.S_ISDIR(real.lstat().st_mode)
    return is_folder and set(os.listdir(real)) <= set(os.listdir(seen))
