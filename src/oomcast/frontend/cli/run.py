"""The `oomcast run` command, which runs the real job under the guard and the monitor."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import time
import traceback
from pathlib import Path
from typing import Annotated, NoReturn

import platformdirs
import typer

from oomcast.common import debug
from oomcast.common.capture.file import Capture
from oomcast.common.capture.request import Request
from oomcast.common.errors import InputError, OomcastError
from oomcast.common.messages.text import text
from oomcast.frontend.cli import options
from oomcast.frontend.cli.options import option
from oomcast.frontend.launch import launch
from oomcast.frontend.plan.local_gpus import parse_gpu
from oomcast.frontend.report import run as report
from oomcast.frontend.report.sizes import parse_size
from oomcast.frontend.report.terminal import tell

KEPT_DAYS = 30  # for captures that were not given a place


_WORDS = typer.Argument(metavar="-- COMMAND", show_default=False)
_WATCH = option("--watch-only", None, "Record and diagnose, but change nothing.")
_SKIP = option("--skip-rows", None, "Skip and log a row that cannot be made to fit in memory.")
_LIMIT = option("--memory-limit", "SIZE", "The most that PyTorch may reserve on a GPU.")
_CAPTURE = option("--capture", "FILE", "Where to record the run. Default: your cache folder.")
_VIRTUAL = option("--virtual-gpu", "NAME", "Really train a small job on the CPU, as on this GPU.")


def command(
    words: Annotated[list[str] | None, _WORDS] = None,
    watch_only: Annotated[bool, _WATCH] = False,
    skip_rows: Annotated[bool, _SKIP] = False,
    memory_limit: Annotated[str | None, _LIMIT] = None,
    capture: Annotated[Path | None, _CAPTURE] = None,
    virtual_gpu: Annotated[str | None, _VIRTUAL] = None,
    json: options.Json = None,
    html: options.Html = None,
    lang: options.Lang = "",
) -> None:
    """Run a job for real, saving GPU memory when it must, without changing the training.

    \b
    oomcast run -- python train.py
    oomcast run -- torchrun --nproc_per_node 4 train.py

    The job's output, signals and exit code pass through.
    """
    if not words:
        raise InputError(text("run.no_command"))
    if watch_only and skip_rows:
        raise InputError(text("run.watch_and_skip"))
    gpu_spec, count = parse_gpu(virtual_gpu) if virtual_gpu is not None else (None, None)
    if count not in (None, 1):
        raise InputError(text("run.one_virtual"))
    options.check_outputs(json, html, capture, inputs=words)
    request = Request(
        mode="run",
        gpu_spec=gpu_spec,
        compute=gpu_spec is not None,
        memory_limit=None if memory_limit is None else parse_size(memory_limit),
        guard=not watch_only,
        guard_options={"watch_only": watch_only, "skip_rows": skip_rows},
        language=options.language(),
    )
    follower = report.Follower(lambda message: tell(message, lang))
    recorded = launch(words, request, keep=capture or _new_capture(), on_progress=follower)
    try:
        _conclude(recorded, json, lang)
        options.write_html(html, "run", recorded)
    except OomcastError as error:  # told here, so that the exit code stays the job's
        tell(error.message, lang)
    except Exception:
        traceback.print_exc()
        tell(text("cli.bug"), lang)
    _exit_as(report.exit_code(recorded))


def _conclude(capture: Capture, json: str | None, language: str) -> None:
    with contextlib.suppress(OSError):
        report.print_summary(capture, language, sys.stderr)
    options.write_json(json, report.to_json(capture))


def _new_capture() -> Path | None:
    """Make an empty capture file in the cache folder, and delete the old ones there.

    Returns None where nothing can be kept, such as in a read-only home.
    """
    folder = platformdirs.user_cache_path("oomcast") / "runs"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for old in folder.glob("run-*.jsonl"):
            if time.time() - old.stat().st_mtime > KEPT_DAYS * 86_400:
                old.unlink()
        path = folder / f"run-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}.jsonl"
        path.touch(exist_ok=False)
    except OSError as error:
        debug.caught("making a place for the capture", error)
        return None
    return path


def _exit_as(code: int) -> NoReturn:
    """End as the job did: with its exit code, or by its signal, since schedulers can tell."""
    if code < 0:
        import resource  # not on Windows, where no exit code is negative

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # the job's core file must stay
        with contextlib.suppress(OSError, ValueError):
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    raise typer.Exit(code if code >= 0 else 128 - code)
