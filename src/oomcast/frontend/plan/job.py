"""A job that can be forecast many times, each time with different changes."""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from oomcast.common.capture.changes import Revisit
from oomcast.common.capture.file import Capture
from oomcast.common.capture.job import Crash
from oomcast.common.capture.request import Request
from oomcast.common.catalog.frameworks import FRAMEWORKS, VLLM_VARIABLE, Style
from oomcast.common.catalog.settings import Changes, Keys
from oomcast.common.notebook import names_a_notebook
from oomcast.frontend.fixes.writing import as_flags, translate
from oomcast.frontend.launch import launch, launch_from
from oomcast.frontend.launch.scratch import new_scratch
from oomcast.frontend.launch.standby import ALLOCATOR_VARIABLE, Standby
from oomcast.frontend.plan import notebook
from oomcast.frontend.plan.configs import Config, find_config, framework_of_program
from oomcast.frontend.plan.relaunch import settled_capture
from oomcast.frontend.plan.stack import Stack
from oomcast.frontend.plan.verdict import Result, judge
from oomcast.frontend.plan.versions import release

Progress = Callable[[Capture], None]
_RANKS = re.compile(r"(--(?:nproc[-_]per[-_]node|num[-_]processes|num[-_]gpus))(?:=(.*))?")
_PYTHON = re.compile(r"python[\d.]*")


@dataclass(frozen=True)
class Job:
    """The user's command, what the agent is asked to do with it, and the changes to try."""

    command: list[str]
    request: Request
    changes: Changes = field(default_factory=dict)
    env: dict[str, str] | None = None
    cwd: str | None = None
    recipe: list[str] | None = None  # `--model` and its options, when the job is our own
    versions: dict[str, str] = field(default_factory=dict)  # of its libraries, once it has run
    stack: Stack | None = None  # our environment in which it is forecast, if not in its own
    known_bug: Crash | None = None  # what it raised when it ran, after it had run out of memory
    standby: Standby | None = None  # for the copy of its process, from which later forecasts start
    leaves_copy: bool = False  # This is the forecast that leaves that copy.

    def changed(self, changes: Changes) -> Job:
        return dataclasses.replace(self, changes={**self.changes, **changes})

    def with_request(self, **fields: Any) -> Job:
        return dataclasses.replace(self, request=dataclasses.replace(self.request, **fields))

    def with_vllm(self) -> Job:
        """Return the job with the stand-in for vLLM, even where vLLM is not installed."""
        env = {VLLM_VARIABLE: os.environ.get(VLLM_VARIABLE) or "1", **(self.env or {})}
        return dataclasses.replace(self, env=env)

    @property
    def is_notebook(self) -> bool:
        return names_a_notebook(self.command)

    @property
    def config(self) -> Config | None:
        return find_config(self.command, self.cwd)

    @property
    def framework(self) -> str | None:
        """The framework whose keys the command takes, if that shows before it has run."""
        if self.recipe is not None:
            return "recipe"
        if self.is_notebook:
            return None
        config = self.config
        return config.framework if config else framework_of_program(self.command)

    @property
    def flag_style(self) -> Style:
        """How the command takes a setting on its command line."""
        return "switches" if FRAMEWORKS[self.framework or "plain"].style == "switches" else "flags"

    def split(self, changes: Changes) -> tuple[Keys, Changes]:
        """Return the changes in the framework's own keys, and those that the agent has to make.

        A framework is given its own keys, so that what is forecast is what will be pasted.
        """
        config = self.config
        flags = [word[2:].partition("=")[0] for word in self.command if word.startswith("--")]
        given = {*flags, *(config.values if config else ())}
        version = self.versions.get(FRAMEWORKS[self.framework or "plain"].package, "")
        return translate(changes, self.framework, given, release(version))

    def relaunched(self, changes: Changes) -> list[str]:
        """Return the command with the launcher and the number of ranks that the changes ask for."""
        command = list(self.command)
        if changes.get("ddp") and is_plain_python(command):
            rest = command[1 + (command[1:2] == ["-u"]) :]
            launcher = [command[0], "-m", "torch.distributed.run"]
            command = [*launcher, "--nproc_per_node", str(changes["ddp"]), *rest]
        return _with_ranks(command, changes["gpus"]) if "gpus" in changes else command

    def variables(self, changes: Changes) -> dict[str, str]:
        """Return the environment variables that these changes set."""
        found = {ALLOCATOR_VARIABLE: changes["allocator"]} if "allocator" in changes else {}
        if "gpus" in changes and self.relaunched(changes) == self.command:
            found["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, range(changes["gpus"])))
            if "NPROC_PER_NODE" in (os.environ | (self.env or {})):  # ms-swift and LLaMA-Factory
                found["NPROC_PER_NODE"] = str(changes["gpus"])
        return found

    def forecast(
        self, on_progress: Progress | None, keep: Path | None = None, show_output: bool = False
    ) -> Result:
        """Run the changed job on the virtual GPU, and judge it. The capture is saved to `keep`."""
        own, inside = self.split(self.changes)
        request = dataclasses.replace(
            self.request,
            overrides=inside,
            follows_recovery=not self.changes,  # A fix or a size must fit without failing first.
            guard=self.changes.get("guard", self.request.guard),
            gpus=self.changes.get("gpus", self.request.gpus),
            notebook=self.is_notebook,
        )
        command = self.relaunched(self.changes)
        if self.is_notebook:
            command = notebook.launch_command(self.command[0], self.stack)
        env = (self.env or {}) | self.variables(self.changes)
        if self.stack:
            command, env = self.stack.command(command), env | self.stack.variables
            request.reported_torch = self.stack.reported_torch

        def afresh(request: Request) -> Capture:
            # The first forecast leaves the copy. One with overrides has made patches for them.
            is_first = self.leaves_copy and request.revisit == Revisit() and not request.overrides
            standby = self.standby if is_first else None
            with standby.new_scratch() if standby else new_scratch() as scratch:
                return launch(
                    self._with_keys(command, own, scratch.folder("config")),
                    request,
                    env=env,
                    cwd=self.cwd,
                    keep=keep,
                    on_progress=on_progress,
                    show_output=show_output,
                    scratch=scratch,
                    standby=standby,
                )

        def from_copy(request: Request) -> Capture:
            if self.standby is None or self.leaves_copy or (own and self.config):
                return afresh(request)
            words = [*command, *as_flags(own, self.flag_style)]
            options: dict[str, Any] = {"env": env, "cwd": self.cwd, "on_progress": on_progress}
            capture = launch_from(self.standby, words, request, **options)
            # A copy may be the cause of a crash, as a fork may be in any program.
            return afresh(request) if capture is None or self._is_in_doubt(capture) else capture

        return judge(settled_capture(request, from_copy), self.known_bug)

    def _is_in_doubt(self, capture: Capture) -> bool:
        return judge(capture, self.known_bug).verdict == "unknown"

    def _with_keys(self, command: list[str], keys: Keys, folder: Path) -> list[str]:
        """Return the command with these keys: as flags, or in a copy of its config in `folder`."""
        if not keys:
            return command
        config = self.config
        if config is None:
            return [*command, *as_flags(keys, self.flag_style)]
        copy = folder / Path(config.path).name
        copy.write_text(yaml.safe_dump(config.values | keys, sort_keys=False), encoding="utf-8")
        return config.replaced_in(command, str(copy), keys)


def _with_ranks(command: list[str], count: int) -> list[str]:
    for index, word in enumerate(command):
        if match := _RANKS.fullmatch(word):
            after = index + (1 if match[2] is not None else 2)
            return [*command[:index], match[1], str(count), *command[after:]]
    if Path(command[0]).name == "accelerate":  # the count is in its config file
        return [*command[:2], "--num_processes", str(count), *command[2:]]
    return command


def is_plain_python(command: list[str]) -> bool:
    """Say whether the command starts Python directly, with no distributed launcher."""
    launched = any(word.startswith(("torch.distributed", "accelerate.")) for word in command)
    return bool(_PYTHON.fullmatch(Path(command[0]).name)) and not launched
