"""Gathers what a log says about the job: its settings, versions, framework and GPUs."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from oomcast.common.catalog.frameworks import (
    FRAMEWORKS,
    OLDEST_TORCH_FOR_SDPA,
    PACKAGED_FRAMEWORKS,
    FrameworkSpec,
)
from oomcast.frontend.explain.parse.command import EXPORTING, Command, find_command
from oomcast.frontend.explain.parse.frames import Frame, all_frames
from oomcast.frontend.explain.parse.implied import implied_settings
from oomcast.frontend.explain.parse.lines import Line
from oomcast.frontend.explain.parse.machine import Sign, signs_of
from oomcast.frontend.explain.parse.messages import Message
from oomcast.frontend.explain.parse.settings import KEYS, MICRO_BATCH_KEYS, Setting

_VERSION = re.compile(
    r"(?<![\w.-])(?:py|ms[-_])?(torch|transformers|trl|swift)`?(?: version[^:\n]{0,10})?"
    r"[ :=]{1,60}(\d{1,3}(?:\.\d{1,3}){1,2})"
)
_SIBLING = re.compile(r"(?:Killing subprocess|Sending process|\(pid:) (\d+)")
_OFF = ("false", "0", "none", "null", "no", "off")
_WITH_ROLLOUTS = ("grpo", "ppo", "rloo", "gkd")  # objectives whose batches are generated
_QUANTIZED = ("int4", "4bit", "gptq", "awq")  # in the name of a checkpoint
_COMMON_WORDS = {"model", "stage"}  # in a log, these keys point to no framework


@dataclass
class Job:
    """A job as its log shows it. Its methods take the names in `KEYS`, such as "batch_size"."""

    settings: dict[str, Setting] = field(default_factory=dict)  # by key
    versions: dict[str, tuple[int, ...]] = field(default_factory=dict)
    command: Command | None = None
    framework: str = "plain"
    ranks: int = 0  # processes, where a launcher shows them
    supported: bool = True  # `plan` works with every framework that it uses
    guarded: bool = True  # and so does the guard
    signs: dict[Sign, Line] = field(default_factory=dict)

    @property
    def spec(self) -> FrameworkSpec:
        return FRAMEWORKS[self.framework]

    def recognise(self, frames: Sequence[Frame], lines: Sequence[Line] = ()) -> None:
        """Find the job's framework, and add the settings that its frames prove."""
        found = _frameworks(self, frames, lines)
        self.framework = found[0]
        self.supported = all(FRAMEWORKS[name].supported for name in found)
        self.guarded = all(FRAMEWORKS[name].guarded for name in found)
        for setting in implied_settings(frames, self.command):
            self.settings.setdefault(setting.key, setting)

    def get(self, name: str) -> Setting | None:
        """Return the most exact of the keys that the log has for this name."""
        return next(self.all(name), None)

    def all(self, name: str) -> Iterator[Setting]:
        own = MICRO_BATCH_KEYS.get(self.spec.trains or "", []) if name == "batch_size" else []
        return (self.settings[key] for key in (*own, *KEYS[name]) if key in self.settings)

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
        if self.framework == "unsloth":
            return not self.on("full")
        few = 0 < (self.number("trainable") or 0) < (self.number("parameters") or 0) / 10
        return self.on("adapters") or few

    @property
    def trains_all_weights(self) -> bool:
        """Whether the log shows full tuning. A diffusion script's name says which it does."""
        by_script = self.spec.trains == "diffusion" and self.command is not None
        return not self.adapters and (by_script or self.word("method") == "full" or self.on("full"))

    @property
    def bits(self) -> int | None:
        """The bits of a weight, if the settings or the checkpoint's name give them."""
        if self.on("8bit"):
            return 8
        named = any(mark in self.word("model") for mark in _QUANTIZED)
        return self.number("bits") or (4 if self.on("4bit") or named else None)

    @property
    def shards_weights(self) -> bool:
        """Whether each GPU holds only a part of the weights."""
        split = any(setting.value not in ("0", "1") for setting in self.all("model_parallel"))
        return split or self.on("fsdp") or self.zero_stage == 3 or self.spec.shards_weights

    @property
    def has_engine(self) -> bool:
        """Whether the job runs vLLM or SGLang, on these GPUs or on others."""
        # A dump of all the arguments has the engine's share even where there is no engine.
        chosen = self.on("engine") if self.get("engine") else self.on("engine_share")
        return chosen or "engine" in self.signs or self.spec.trains == "rollouts"

    @property
    def colocated_engine(self) -> bool:
        """Whether a rollout engine shares the GPUs of the trainer."""
        if self.framework.startswith("openrlhf"):
            return self.on("engine_colocated")
        if self.get("engine_mode"):
            return self.has_engine and self.word("engine_mode") != "server"
        serves = self.framework == "trl" and self.versions.get("trl", (1,)) < (1,)  # by default
        return self.has_engine and not (serves or self.on("engine_apart"))

    @property
    def engine_share(self) -> float | None:
        """The share of each GPU that the engine is told to take."""
        value = self.word("engine_share")
        return float(value) if re.fullmatch(r"0?\.\d{1,20}|1(?:\.0)?", value) else None

    @property
    def engine_sleeps(self) -> bool:
        """Whether the engine gives up its memory while the trainer works, as verl's does."""
        if self.get("engine_sleeps"):
            return self.on("engine_sleeps")
        return self.spec.trains == "rollouts" or "sleeping" in self.signs

    @property
    def rollouts(self) -> bool:
        """Whether the job generates the batches that it trains on."""
        objective = self.word("objective")
        return self.has_engine or (
            objective in _WITH_ROLLOUTS if objective else self.on("generations")
        )

    @property
    def exports(self) -> bool:
        """Whether the job's command merges or converts a model, and trains nothing."""
        if self.on("export"):
            return True
        if self.command is None:
            return False
        named = any(word in self.command.script for word in ("merge", "export"))
        return named or any(word in EXPORTING for word in self.command.words[1:2])

    @property
    def batch(self) -> int | None:
        default = self.spec.default_batch_size if self.command else None
        return self.number("batch_size") or default

    @property
    def checkpointing(self) -> bool:
        if self.get("checkpointing"):
            return self.on("checkpointing")
        if self.get("recompute"):
            return self.word("recompute") == "full"
        return self.spec.frugal_defaults and not self.on("no_checkpointing")

    @property
    def offloads(self) -> bool:
        return self.on("offload") or "offload" in self.word("deepspeed") + self.word("fsdp")

    @property
    def offloads_weights(self) -> bool:
        """Whether the weights are in RAM too. The stock ZeRO-3 configs named "offload" do that."""
        named = "offload" in self.word("deepspeed") + self.word("fsdp")
        return self.on("offloaded_weights") or (named and self.shards_weights)

    @property
    def flash(self) -> bool:
        return any(word in self.word("attention") for word in ("fa2", "flash", "true"))

    @property
    def supports_sdpa(self) -> bool:
        """Whether torch is 2.1.1 or later, from which transformers uses SDPA. Unknown counts."""
        return self.versions.get("torch", (9,)) >= OLDEST_TORCH_FOR_SDPA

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
    lines: Sequence[Line], settings: Sequence[Setting], message: Message, frames: Sequence[Frame]
) -> Job:
    """Describe the job that failed with this message.

    In a discussion, only the settings of the person who posted the failure count. Of those, the
    last before the failure is taken, or else the first after it.
    """
    at = message.line
    own = [line for line in lines if line.speaker == at.speaker]
    job = Job(command=find_command(lines, at), signs=signs_of(own))
    for setting in settings:
        ours = setting.line.speaker in ("", at.speaker)
        if ours and (setting.line.index <= at.index or setting.key not in job.settings):
            job.settings[setting.key] = setting
    for line in own:
        for package, version in _VERSION.findall(line.text[:300].lower()):
            job.versions.setdefault(package, tuple(map(int, version.split("."))))
    if message.newest_torch:
        job.versions.setdefault("torch", message.newest_torch)
    job.recognise(frames, own)
    job.ranks = job.number("processes") or _count_ranks(lines, at)
    return job


def _frameworks(job: Job, frames: Sequence[Frame], lines: Sequence[Line]) -> list[str]:
    """Return the frameworks that the job uses, the outermost first.

    They are recognised by the command, the traceback or their output, or else by the keys in use.
    """
    # Another rank's traceback may be more complete than that of the one that failed.
    paths = " ".join(frame.module for frame in (*frames, *all_frames(lines))).lower()
    words = "\n".join(f"({line.actor}) {line.text}" for line in lines).lower()
    program = job.command.words[0] if job.command else ""
    found = [
        each.name
        for each in FRAMEWORKS.values()
        if program in each.programs
        or any(part in paths for part in each.traceback_paths)
        or any(sign in words for sign in each.signs)
    ]
    keys = job.settings.keys() - _COMMON_WORDS
    by_keys = [f.name for f in PACKAGED_FRAMEWORKS if len(keys.intersection(f.typical_keys)) >= 2]
    by_keys += [f.name for f in PACKAGED_FRAMEWORKS if keys.intersection(f.unique_keys)]
    if found == ["unsloth"] and by_keys[:1] != ["trl"]:  # a framework may drive it from a config
        found = by_keys[:1] + found
    trainer = (
        "per_device_train_batch_size" in job.settings
        or "transformers/trainer" in paths
        or any(frame.function == "_inner_training_loop" for frame in frames)
    )
    return found or by_keys or ["trainer" if trainer else "plain"]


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
