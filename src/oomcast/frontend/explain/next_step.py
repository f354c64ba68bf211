"""Chooses the command that `explain` ends with, which settles what a log cannot."""

from __future__ import annotations

import re
import shlex
from collections.abc import Sequence

from oomcast.common.catalog.frameworks import OLDEST
from oomcast.common.catalog.gpu_table import ALSO_LOGGED
from oomcast.common.catalog.gpus import COMMON_GPUS, GpuSpec, option_name
from oomcast.common.catalog.models import find_model
from oomcast.common.messages.text import Text, text
from oomcast.frontend.diagnosis.causes import Cause
from oomcast.frontend.explain.circumstances import circumstances_of
from oomcast.frontend.explain.parse.command import Command
from oomcast.frontend.explain.parse.failures import LoggedFailure
from oomcast.frontend.explain.parse.job import Job
from oomcast.frontend.explain.parse.lines import Line
from oomcast.frontend.explain.parse.prose import own_lines
from oomcast.frontend.explain.remedies import YOUR_COMMAND

GIB = 2**30
CAPACITY_TOLERANCE = 0.45 * GIB  # one model's capacity varies by this much with the driver
SNAPSHOTS_FROM = (2, 1)  # the first torch with `_record_memory_history` as it is today
_VARIABLE = re.compile(r"(\$(?:[A-Za-z_]\w*|\{[A-Za-z_]\w*\}))", re.ASCII)
_JOB_FILE = re.compile(r"[^-=][^=]*\.py|\$[\w{}/]+|--module")
# A count of GPUs in prose, such as "4x A100" or "8张3090".
_COUNTED = re.compile(
    r"(?<![\w.])(\d{1,2}) ?(?:[x*×]|张|卡|块) ?(?:rtx ?)?[avh]?\d{2,4}(?!\d|\.\d| ?x)"
)


def next_step(
    logged: LoggedFailure, causes: Sequence[Cause], lines: Sequence[Line]
) -> tuple[Text | None, str | None]:
    """Return a sentence and a command: mostly `oomcast plan` for this job. Both may be None."""
    first = causes[0]
    circumstances = circumstances_of(logged.job, logged)
    if first.id in ("not-oom", "host-memory") or "not_cuda" in circumstances:
        return None, None
    if first.id == "other-process":
        tool = "rocm-smi --showpids" if logged.message.backend == "hip" else "nvidia-smi"
        return text("explain.next_look"), tool
    if "unsupported" in circumstances:
        records = logged.job.versions.get("torch", SNAPSHOTS_FROM) >= SNAPSHOTS_FROM
        if records and logged.on_gpu and not logged.in_engine and first.confidence != "high":
            return text("explain.next_snapshot"), "oomcast explain snapshot.pickle"
        if "too_old" in circumstances:
            oldest = {name: ".".join(map(str, first)) for name, first in OLDEST.items()}
            return text("explain.next_too_old", **oldest), None
        return None, None
    words = ["oomcast", "plan", *_gpus(logged, lines)]
    if logged.capped:
        words += ["--memory-limit", f"{logged.size('allowed') / GIB:.4g}GiB"]
    if (command := logged.job.command) and _runs_as_it_is(command):
        variables = (word.partition("=") for word in command.variables)
        prefix = "".join(f"{name}={_quote(value)} " for name, _, value in variables)
        line = prefix + " ".join(map(_quote, [*words, "--", *command.words]))
    elif recipe := _recipe(logged.job):
        line = shlex.join([*words, *recipe])
    else:
        line = f"{shlex.join(words)} -- {YOUR_COMMAND}"
    return text(
        "explain.next_plan" if first.confidence == "high" else "explain.next_undecided"
    ), line


def _runs_as_it_is(command: Command) -> bool:
    """Whether a command names what it runs, and has nothing left out or computed by a shell."""
    words = command.words
    names_a_job = "-m" in words or any(_JOB_FILE.fullmatch(word) for word in words[1:])
    launcher = command.launched or words[0].startswith("python")
    unclear = any("..." in word or "$" in _VARIABLE.sub("", word) for word in words)
    return (names_a_job or not launcher) and not unclear


def _quote(word: str) -> str:
    """Quote a word for a shell, but leave its `$VARIABLE`s for the shell to fill in."""
    parts = _VARIABLE.split(word)
    parts[::2] = [shlex.quote(part) if part else "" for part in parts[::2]]
    return "".join(parts) or "''"


def _recipe(job: Job) -> list[str]:
    """Return the options of `plan --model`, for a log that has the settings but no command."""
    model = find_model(job.word("model"), exact=True)
    sharded = job.on("deepspeed") or job.on("fsdp")
    if (
        not (model and job.batch and job.max_length)
        or sharded
        or job.rollouts
        or job.framework == "unsloth"  # which needs much less than the recipe would
        or job.word("objective") not in ("", "sft", "pt")
    ):
        return []
    words = [
        "--model",
        model.short_name,
        "--batch",
        str(job.batch),
        "--length",
        str(job.max_length),
    ]
    if job.adapters:
        words += ["--lora", str(job.number("lora") or 8)]
        words += ["--quantize", "4bit"] if job.on("4bit") or job.number("bits") == 4 else []
    return [*words, "--checkpointing"] if job.checkpointing else words


def _gpus(logged: LoggedFailure, lines: Sequence[Line]) -> list[str]:
    """Return `--gpu` with the count that the launcher or the user's words give, if it is known."""
    own = " ".join(
        line.text[:500] for line in own_lines(lines, logged.message.line.speaker)
    ).lower()
    counted = _COUNTED.search(own)
    count = logged.job.ranks or logged.job.visible or (int(counted[1]) if counted else 1)
    name = gpu_name(logged.size("capacity"), logged.message.backend, own)
    return ["--gpu", f"{count}x{name}" if count > 1 else name] if name else []


def _distance(gpu_spec: GpuSpec, capacity: int) -> float:
    """Return how far a logged capacity is from the nearest that this GPU is known to report."""
    known = (gpu_spec.capacity, ALSO_LOGGED.get(gpu_spec.name, 0) * GIB)
    return min(abs(each - capacity) for each in known)


def gpu_name(capacity: int, backend: str | None, words: str = "") -> str:
    """Return the name of the GPU with this capacity. Of several, prefer one that `words` name."""
    vendor = "amd" if backend == "hip" else "nvidia"
    gpu_specs = [gpu_spec for gpu_spec in COMMON_GPUS if gpu_spec.vendor == vendor]
    if capacity:
        near = (each for each in gpu_specs if _distance(each, capacity) <= CAPACITY_TOLERANCE)
        gpu_specs = sorted(near, key=lambda each: (not each.measured, _distance(each, capacity)))
    tokens = set(re.findall(r"[a-z]*\d+g?", words.replace("rtx", " "))) if words else set()
    named = [
        gpu_spec
        for gpu_spec in gpu_specs
        if option_name(gpu_spec).lower().partition("-")[0] in tokens
    ]
    if not capacity:  # then only the words tell one size of a model from another
        named.sort(key=lambda each: option_name(each).lower().partition("-")[2][:-1] not in tokens)
    if named or (gpu_specs and capacity):
        return option_name((named or gpu_specs)[0])
    return f"{-(-capacity // GIB)}GB" if capacity else ""
