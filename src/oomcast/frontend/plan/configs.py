"""Recognises a framework's YAML config, and builds the command that trains from it."""

from __future__ import annotations

import itertools
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

import yaml

from oomcast.common.catalog.frameworks import FRAMEWORKS, PACKAGED_FRAMEWORKS, FrameworkSpec
from oomcast.common.catalog.settings import Keys
from oomcast.common.errors import InputError
from oomcast.common.messages.text import text
from oomcast.frontend.fixes.writing import as_flags

SUFFIXES = (".yaml", ".yml")
MAX_BYTES = 2**20
_MODEL_KEYS = {key for framework in PACKAGED_FRAMEWORKS for key in framework.model_keys}


@dataclass(frozen=True)
class Config:
    """A framework's YAML config that the job's command names."""

    path: str  # as the command spells it
    framework: str
    values: Keys

    def replaced_in(self, command: list[str], path: str, keys: Keys) -> list[str]:
        """Return the command with `path`, a copy that holds `keys`, in place of this file.

        A key on the command line wins over the file, so any that is there is given again at the
        end.
        """
        words = [
            word.removesuffix(self.path) + path if self.path in _possible_paths(word) else word
            for word in command
        ]
        return [*words, *itertools.chain(*on_command_line(command, keys).values())]


def on_command_line(command: list[str], keys: Keys) -> dict[str, list[str]]:
    """Return those of the keys that a command gives, each as the words that give its new value."""
    found = {}
    for key, value in keys.items():
        flag, word = as_flags({key: value})
        if any(given.startswith(f"{key}=") for given in command):
            found[key] = [f"{key}={word}"]
        elif any(given.partition("=")[0] == flag for given in command):
            found[key] = [flag, word]
    return found


def _possible_paths(word: str) -> tuple[str, str]:
    """Return the word itself, and what follows its `=`, as in `--config=train.yaml`."""
    return word, word.partition("=")[2]


def read_yaml(path: str | Path) -> Keys:
    try:
        if os.path.getsize(path) > MAX_BYTES:
            raise InputError(text("question.config_large", path=str(path), limit=MAX_BYTES))
        values = yaml.safe_load(Path(path).read_bytes())
    except OSError as error:
        reason = error.strerror
        raise InputError(text("capture.unreadable", path=str(path), reason=reason)) from error
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        reason = " ".join(str(error).split())
        raise InputError(text("question.config_broken", path=str(path), reason=reason)) from error
    return values if isinstance(values, dict) else {}


def framework_of_config(values: Keys) -> str | None:
    """Return the framework whose typical keys a config has most of. It must also name a model."""
    best = max(PACKAGED_FRAMEWORKS, key=lambda framework: _count_typical(framework, values))
    return best.name if _count_typical(best, values) and _MODEL_KEYS & values.keys() else None


def _count_typical(framework: FrameworkSpec, values: Keys) -> int:
    return len(values.keys() & framework.typical_keys)


def framework_of_program(command: list[str]) -> str | None:
    names = {Path(word).name.partition(".")[0] for word in command[:8]}
    return next((f.name for f in FRAMEWORKS.values() if names & set(f.programs)), None)


def find_config(command: list[str], cwd: str | None = None) -> Config | None:
    """Return the framework's config among a command's words, if there is one.

    Any script may take a YAML file of its own. So a file counts only if the command is a
    framework's, or if the file has at least three keys that are typical of one.
    """
    program = framework_of_program(command)
    for name in (name for word in command for name in _possible_paths(word)):
        path = Path(cwd or ".", name)
        if not name.lower().endswith(SUFFIXES) or not os.path.isfile(path):
            continue
        try:
            values = read_yaml(path)
        except InputError:  # the job will say so itself
            continue
        framework = framework_of_config(values)
        if program and _MODEL_KEYS & values.keys():
            return Config(name, program, values)
        if framework and _count_typical(FRAMEWORKS[framework], values) > 2:
            return Config(name, framework, values)
    return None


def command_for(words: list[str], cwd: str | None = None, programs: str | None = None) -> list[str]:
    """Turn `train.yaml` into its framework's command. Any other command stays as it is.

    `programs` is the PATH on which the framework must be, if it is not our own.
    """
    path, *rest = words
    if not path.lower().endswith(SUFFIXES):
        return words
    values = read_yaml(Path(cwd or ".", path))
    if "compute_environment" in values or "distributed_type" in values:
        raise InputError(text("question.config_accelerate", path=path))
    name = framework_of_config(values) or ("trl" if "model_name_or_path" in values else None)
    if name is None:
        known = [framework.title for framework in PACKAGED_FRAMEWORKS if framework.typical_keys]
        raise InputError(text("question.config_foreign", path=path, known=known))
    if values.keys() & {"dataset_mixer", "dataset_mixture"} and not values.get("dataset_name"):
        raise InputError(text("question.config_handbook", path=path))
    framework = FRAMEWORKS[name]
    if shutil.which(framework.programs[0], path=programs) is None:
        details = {"framework": framework.title, "install": framework.install}
        raise InputError(text("question.not_installed", path=path, **details))
    return [framework.programs[0], *_subcommand(framework, values), path, *rest]


def _subcommand(framework: FrameworkSpec, values: Keys) -> list[str]:
    """Return the words between the framework's program and the path of this config."""
    called_for = [name for name, keys in framework.subcommands.items() if values.keys() & keys]
    words = (called_for or list(framework.subcommands))[:1]
    return [*words, framework.config_flag] if framework.config_flag else words
