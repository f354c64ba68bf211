"""Starts the child process that holds the tokenizer, and exchanges samples and lengths with it."""

from __future__ import annotations

import contextlib
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import IO

import oomcast
from oomcast.common import debug
from oomcast.common.errors import InputError, OomcastError
from oomcast.common.messages.text import Text, text
from oomcast.frontend.launch.interpreter import python_with
from oomcast.recipes.scan.protocol import Reply, Sample, Settings

Measurer = Callable[[list[Sample]], Reply]
# The other interpreter gets our package, and neither our other packages nor the current folder.
_BOOTSTRAP = """
import importlib.util, sys
sys.path = [entry for entry in sys.path if entry]
spec = importlib.util.spec_from_file_location("oomcast", sys.argv[1])
sys.modules["oomcast"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules["oomcast"])
from oomcast.recipes.scan.serve import main
main()
"""


def interpreter(python: str | None) -> str:
    """Choose the child's Python: the one named, or else one that has transformers."""
    if python is not None:
        if found := shutil.which(python):
            return found
        raise InputError(text("scan.no_python", python=python))
    # If none has it, the child says what to install, and into the active environment.
    return python_with("transformers") or shutil.which("python") or sys.executable


@contextlib.contextmanager
def start(settings: Settings, python: str | None = None) -> Iterator[Measurer]:
    """Run the child during the block, and give a function that has it measure samples."""
    command = [interpreter(python), "-c", _BOOTSTRAP, oomcast.__file__]
    env = {"TOKENIZERS_PARALLELISM": "true", **os.environ, "CUDA_VISIBLE_DEVICES": ""}
    with tempfile.TemporaryFile() as log:
        pipe = subprocess.PIPE
        errors = None if debug.enabled("error") else log
        process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=errors, env=env)
        try:
            _send(process, settings)
            yield lambda samples: _ask(process, samples, log)
        finally:
            process.kill()
            process.communicate()


def _send(process: subprocess.Popen[bytes], value: object) -> None:
    assert process.stdin is not None
    with contextlib.suppress(BrokenPipeError):  # its last reply says why it left
        pickle.dump(value, process.stdin)
        process.stdin.flush()


def _ask(process: subprocess.Popen[bytes], samples: list[Sample], log: IO[bytes]) -> Reply:
    assert process.stdout is not None
    _send(process, samples)
    try:
        reply: Reply | Text = pickle.load(process.stdout)
    except (EOFError, pickle.UnpicklingError):
        log.seek(max(0, log.seek(0, os.SEEK_END) - 2000))
        output = log.read().decode(errors="replace")
        raise OomcastError(text("scan.child_died", output=output)) from None
    if isinstance(reply, Text):
        raise InputError(reply)
    return reply
