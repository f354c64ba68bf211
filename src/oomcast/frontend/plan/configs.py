"""Recognises a framework's YAML file, and the command that trains from it."""

from __future__ import annotations

import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from oomcast.common.catalog.frameworks import FRAMEWORKS, OLDER_KEYS, as_flags
from oomcast.common.errors import InputError
from oomcast.common.messages.text import text

SUFFIXES = (".yaml", ".yml")
LARGEST = 2**20


@dataclass(frozen=True)
class Config:
    path: str  # as the command spells it
    framework: str
    values: dict[str, Any]

    def respelled(self, keys: dict[str, Any]) -> dict[str, Any]:
        """A file written for an older release keeps that release's keys."""
        older = {new: old for new, old in OLDER_KEYS if old in self.values}
        return {older.get(key, key): value for key, value in keys.items()}

    def replaced_in(self, command: list[str], path: str, keys: dict[str, Any]) -> list[str]:
        """The command with another file. A key that it also gives would win, so that follows."""
        words = [
            word.removesuffix(self.path) + path if self.path in _values(word) else word
            for word in command
        ]
        for key, value in keys.items():
            flag, word = as_flags({key: value})
            if any(given.startswith(f"{key}=") for given in command):
                words.append(f"{key}={word}")
            elif any(given.partition("=")[0] == flag for given in command):
                words += [flag, word]
        return words


def _values(word: str) -> tuple[str, str]:
    return word, word.partition("=")[2]


def read_yaml(path: str | Path) -> dict[str, Any]:
    try:
        if os.path.getsize(path) > LARGEST:
            raise InputError(text("question.config_large", path=str(path), limit=LARGEST))
        values = yaml.safe_load(Path(path).read_bytes())
    except OSError as error:
        reason = error.strerror
        raise InputError(text("capture.unreadable", path=str(path), reason=reason)) from error
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        reason = " ".join(str(error).split())
        raise InputError(text("question.config_broken", path=str(path), reason=reason)) from error
    return values if isinstance(values, dict) else {}


def whose(values: dict[str, Any]) -> str | None:
    best = max(FRAMEWORKS.values(), key=lambda framework: len(framework.marks & values.keys()))
    return best.name if best.marks & values.keys() and _MODEL_KEYS & values.keys() else None


_MODEL_KEYS = {"model", "base_model", "model_name_or_path", "model_id_or_path"}


def framework_of_program(command: list[str]) -> str | None:
    names = {Path(word).name.partition(".")[0] for word in command[:8]}
    return next((f.name for f in FRAMEWORKS.values() if names & set(f.programs)), None)


def find_config(command: list[str], cwd: str | None = None) -> Config | None:
    """The framework's file among a command's words. Anyone's script may take a YAML of its own."""
    program = framework_of_program(command)
    for name in (name for word in command for name in _values(word)):
        path = Path(cwd or ".", name)
        if not name.lower().endswith(SUFFIXES) or not os.path.isfile(path):
            continue
        try:
            values = read_yaml(path)
        except InputError:  # the job will say so itself
            continue
        framework = whose(values)
        if program and _MODEL_KEYS & values.keys():
            return Config(name, program, values)
        if framework and len(FRAMEWORKS[framework].marks & values.keys()) > 2:
            return Config(name, framework, values)
    return None


def command_for(words: list[str], cwd: str | None = None) -> list[str]:
    """`train.yaml` becomes its framework's command. Any other command stays as it is."""
    path, *rest = words
    if not path.lower().endswith(SUFFIXES):
        return words
    values = read_yaml(Path(cwd or ".", path))
    if "compute_environment" in values or "distributed_type" in values:
        raise InputError(text("question.config_accelerate", path=path))
    name = whose(values) or ("trl" if "model_name_or_path" in values else None)
    if name is None:
        known = [framework.title for framework in FRAMEWORKS.values() if framework.marks]
        raise InputError(text("question.config_foreign", path=path, known=known))
    if values.keys() & {"dataset_mixer", "dataset_mixture"} and not values.get("dataset_name"):
        raise InputError(text("question.config_handbook", path=path))
    framework = FRAMEWORKS[name]
    if shutil.which(framework.programs[0]) is None:
        details = {"framework": framework.title, "install": framework.install}
        raise InputError(text("question.not_installed", path=path, **details))
    return [framework.programs[0], *_subcommand(name, values), path, *rest]


def _subcommand(framework: str, values: dict[str, Any]) -> list[str]:
    if framework == "trl":
        return ["dpo" if values.keys() & {"beta", "max_prompt_length"} else "sft", "--config"]
    if framework == "ms-swift":
        return ["rlhf" if "rlhf_type" in values else "sft"]
    return ["train"]
