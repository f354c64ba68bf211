"""Writes the small programs that a dry run finds on its PATH in place of the real ones."""

from __future__ import annotations

import os
import shlex
import sys
from collections.abc import Iterable
from pathlib import Path

from oomcast.common.catalog.frameworks import PACKAGED_FRAMEWORKS
from oomcast.common.messages.text import text
from oomcast.frontend.launch.scratch import Scratch

# These start work outside the write barrier, so a dry run refuses them.
ELSEWHERE = ("sbatch", "srun", "qsub", "bsub", "ssh", "pdsh", "docker", "podman", "kubectl")
# Training scripts end with these, or clear the GPUs with them first. In a dry run they do nothing.
SKIPPED = ("shutdown", "poweroff", "reboot", "halt", "pkill", "killall", "scancel", "scp")
FILE_COMMANDS = ("chmod", "cp", "ln", "mkdir", "mv", "rm", "rmdir", "tee", "touch")
# These start Python, which has to find the agent on its PYTHONPATH.
PYTHON_COMMANDS = (
    *("python", "python3", "torchrun", "accelerate", "deepspeed", "nohup", "uv"),
    *(framework.programs[0] for framework in PACKAGED_FRAMEWORKS if framework.programs),
)


def path_keepers(scratch: Scratch) -> dict[str, str]:
    """Return exported bash functions that keep the agent on PYTHONPATH.

    Without them, a shell script that sets `PYTHONPATH=.` would start Python with no agent.
    """
    path = f'PYTHONPATH={shlex.quote(str(scratch.site))}"${{PYTHONPATH:+:$PYTHONPATH}}"'
    return {
        f"BASH_FUNC_{name}%%": f'() {{ {path} command {name} "$@"; }}' for name in PYTHON_COMMANDS
    }


def harmless(scratch: Scratch, language: str) -> Path:
    """Return a folder of stand-ins for the programs that a dry run skips or refuses."""
    folder = scratch.folder("harmless")
    _write(folder, SKIPPED, "exit 0")
    for name in ELSEWHERE:
        message = text("launch.elsewhere", program=name).render(language)
        _write(folder, [name], f"echo {shlex.quote(message)} >&2; exit 1")
    return folder


def redirected(scratch: Scratch) -> Path:
    """Return a folder of file commands, such as `cp`, whose writes go to the scratch folder.

    They use the redirect in Python, and are for machines that cannot mount an overlay.
    """
    code = "import sys; del sys.path[0]; from oomcast.agent.sandbox.shell import main; main()"
    python = ["env", f"PYTHONPATH={scratch.site}", os.path.realpath(sys.executable), "-c", code]
    folder = scratch.folder("redirected")
    _write(folder, FILE_COMMANDS, f'exec {shlex.join(python)} "${{0##*/}}" "$@"')
    return folder


def _write(folder: Path, names: Iterable[str], script: str) -> None:
    for name in names:
        (folder / name).write_text(f"#!/bin/sh\n{script}\n", encoding="utf-8")
        (folder / name).chmod(0o755)
