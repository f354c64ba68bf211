"""Gathers what a log says about the job: its settings, versions, framework and GPUs."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from oomcast.common.catalog.frameworks import FRAMEWORKS, PACKAGED_FRAMEWORKS
from oomcast.frontend.explain.parse.command import Command, find_command
from oomcast.frontend.explain.parse.frames import Frame
from oomcast.frontend.explain.parse.lines import Line
from oomcast.frontend.explain.parse.settings import KEYS, Setting

_VERSION = re.compile(
    r"(?<![\w.-])(?:py)?(torch|transformers)`?(?: version[^:\n]{0,10})?"
    r"[ :=]{1,60}(\d{1,3}(?:\.\d{1,3}){1,2})"
)
_SIBLING = re.compile(r"(?:Killing subprocess|Sending process|\(pid:) (\d+)")
_OFF = ("false", "0", "none", "null", "no", "off")
_COMMON_WORDS = {"model", "stage"}  # in a log, these keys point to no framework


@dataclass
class Job:
    """A job as its log shows it. Its methods take the names in `KEYS`, such as "batch_size"."""

    settings: dict[str, Setting] = field(default_factory=dict)  # by key
    versions: dict[str, tuple[int, ...]] = field(default_factory=dict)
    command: Command | None = None
    framework: str = "plain"
    ranks: int = 0  # processes, where a launcher shows them

    def get(self, name: str) -> Setting | None:
        """Return the most exact of the keys that the log has for this name."""
        return next(self.all(name), None)

    def all(self, name: str) -> Iterator[Setting]:
        return (self.settings[key] for key in KEYS[name] if key in self.settings)

    def word(self, name: str) -> str:
        """Return the value in lower case, or an empty string if the log has none."""
        setting = self.get(name)
        return setting.value.lower() if setting else ""

    def on(self, name: str) -> bool:
        """Say whether any key for this name has a value other than false, none or 0."""
        return any(setting.value.lower() not in _OFF for setting in self.all(name))

    def number(self, name: str) -> int | None:
        """Return the first value for this name that is a positive whole number."""
        values = (setting.value.replace(",", "") for setting in self.all(name))
        return next((int(v) for v in values if v.isdecimal() and len(v) < 15 and int(v)), None)

    @property
    def max_length(self) -> int | None:
        parts = (self.number("input_length") or 0) + (self.number("output_length") or 0)
        return self.number("max_length") or parts or None

    @property
    def visible(self) -> int:
        """The number of GPUs in CUDA_VISIBLE_DEVICES or its like, or 0 if the log has none."""
        return len(self.word("visible").split(",")) if self.get("visible") else 0

    @property
    def adapters(self) -> bool:
        if self.get("method"):
            return self.on("method") and self.word("method") != "full"
        return self.on("adapters")

    @property
    def batch(self) -> int | None:
        default = FRAMEWORKS[self.framework].default_batch_size if self.command else None
        return self.number("batch_size") or default

    @property
    def frugal_defaults(self) -> bool:
        """Whether the framework turns on 16 bits and checkpointing unless it is told not to."""
        return FRAMEWORKS[self.framework].frugal_defaults

    @property
    def checkpointing(self) -> bool:
        if self.get("checkpointing"):
            return self.on("checkpointing")
        return self.frugal_defaults and not self.on("no_checkpointing")

    @property
    def offloads(self) -> bool:
        return self.on("offload") or "offload" in self.word("deepspeed") + self.word("fsdp")

    @property
    def flash(self) -> bool:
        return any(word in self.word("attention") for word in ("fa2", "flash", "true"))

    @property
    def supports_sdpa(self) -> bool:
        """Whether torch is 2.1.1 or later, from which transformers uses SDPA. Unknown counts."""
        return self.versions.get("torch", (9,)) >= (2, 1, 1)

    @property
    def eager(self) -> bool:
        """Whether attention is eager, by choice or because torch is too old for SDPA."""
        old = "transformers" in self.versions and not self.supports_sdpa
        return self.word("attention") in ("eager", "disabled") or (old and not self.flash)

    @property
    def one_process(self) -> bool:
        """Whether several GPUs are visible to a job that was started with no launcher."""
        plain = self.command is not None and not self.command.launched
        return self.visible > 1 and self.ranks < 2 and plain

    @property
    def zero_stage(self) -> int | None:
        named = re.search(r"(?:zero|stage|z)[_-]?([123])", self.word("deepspeed"))
        stage = self.number("zero") or self.number("objective")  # DeepSpeed's own "stage"
        return int(named[1]) if named else stage

    @property
    def spelled_out(self) -> bool:
        """Whether the log seems to list all the settings, so that a missing one is off."""
        return bool(self.get("batch_size")) and len(list(self.all("usual"))) >= 2


def job_of(
    lines: Sequence[Line], settings: Sequence[Setting], at: Line, frames: Sequence[Frame]
) -> Job:
    """Describe the job that failed at the line `at`.

    In a discussion, only the settings of the person who posted the failure count. Of those, the
    last before the failure is taken, or else the first after it.
    """
    job = Job(command=find_command(lines, at))
    for setting in settings:
        ours = setting.line.speaker in ("", at.speaker)
        if ours and (setting.line.index <= at.index or setting.key not in job.settings):
            job.settings[setting.key] = setting
    for line in lines:
        ours = line.speaker == at.speaker and ("orch" in line.text or "ransformers" in line.text)
        for package, version in _VERSION.findall(line.text[:300].lower()) if ours else ():
            job.versions.setdefault(package, tuple(map(int, version.split("."))))
    job.framework = framework_of(job, frames)
    job.ranks = job.number("processes") or _count_ranks(lines, at)
    return job


def framework_of(job: Job, frames: Sequence[Frame]) -> str:
    """Recognise the framework by the command or the traceback, or else by the keys in use."""
    paths = " ".join(frame.path for frame in frames).lower()
    program = job.command.words[0] if job.command else ""
    for framework in PACKAGED_FRAMEWORKS:
        if program in framework.programs or any(
            part in paths for part in framework.traceback_paths
        ):
            return framework.name
    keys = job.settings.keys() - _COMMON_WORDS
    for framework in PACKAGED_FRAMEWORKS:
        if len(keys.intersection(framework.typical_keys)) >= 2:
            return framework.name
    for framework in PACKAGED_FRAMEWORKS:
        if keys.intersection(framework.unique_keys):
            return framework.name
    trainer = "per_device_train_batch_size" in job.settings or "transformers/trainer" in paths
    return (
        "trainer"
        if trainer or any(f.function == "_inner_training_loop" for f in frames)
        else "plain"
    )


def _count_ranks(lines: Sequence[Line], at: Line) -> int:
    """Count the ranks by `[rankN]` prefixes, and by the processes that the launcher ended."""
    ranks = {line.rank for line in lines if line.rank is not None}
    highest = max(ranks, default=-1) + 1
    if len(ranks) < highest:  # only some have spoken, and most jobs have a power of two
        highest = 1 << (highest - 1).bit_length()
    ended: set[str] = set()
    for line in lines:
        if line.index > at.index:
            if ended and "out of memory" in line.text:
                break
            ended.update(_SIBLING.findall(line.text))
    return max(highest, len(ended))
