"""Reads `--set KEY=VALUE`, and checks afterwards that each change really took effect."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable
from typing import cast

import yaml

from oomcast.common.capture.advice import Applied
from oomcast.common.capture.memory import Step
from oomcast.common.catalog.settings import ALIASES, SETTINGS, Changes, ObservedRun
from oomcast.common.errors import InputError
from oomcast.common.messages.text import Text, text
from oomcast.frontend.plan.job import Job
from oomcast.frontend.plan.verdict import Result

MAX_NUMBER = 2**24


def parse_changes(pairs: Iterable[str]) -> Changes:
    """Turn `KEY=VALUE` pairs into checked changes, under our own names for the settings.

    A key that is not one of ours is kept: it goes to TrainingArguments, or to the framework.
    """
    changes: Changes = {}
    for pair in pairs:
        match = re.fullmatch(r"(?:--)?([A-Za-z_][\w-]*)\s*=\s*(.+)", pair.strip())
        if match is None:
            raise InputError(text("question.set_form", pair=pair))
        key = match[1].replace("-", "_")
        key = key.lower() if key.lower() in SETTINGS else ALIASES.get(key.lower(), key)
        changes[key] = checked(key, _value(match[2]))
    # The framework's own keys go last, so that they win over those that a setting implies:
    # `adapter=qlora` must outlast the `adapter: lora` that axolotl gets with `lora_r=16`.
    return dict(sorted(changes.items(), key=lambda change: change[0] not in SETTINGS))


def _value(word: str) -> object:
    if re.fullmatch(r"[\d.]+e[-+]?\d+", word):  # YAML takes 1e-4 for a string
        return float(word)
    try:
        value = yaml.safe_load(word)
    except (yaml.YAMLError, ValueError):
        return word
    plain = isinstance(value, (bool, int, float, list, dict)) and word.lower() != "no"
    return value if plain or value is None else word  # "no" is one of Trainer's strategies


def checked(key: str, value: object) -> object:
    """Return a setting's value in its usual spelling, or raise InputError if it cannot take it."""
    spec = SETTINGS.get(key)
    if spec is None:
        return value
    if isinstance(value, (str, int)):
        value = spec.synonyms.get(value, value)
    if spec.choices:
        if value not in spec.choices:
            known = list(spec.choices)
            raise InputError(text("question.set_choice", key=key, value=str(value), known=known))
        return value
    if spec.kind is bool:
        if value not in (True, False, "no"):
            known = ["true", "false"]
            raise InputError(text("question.set_choice", key=key, value=str(value), known=known))
        return value not in (False, "no")
    if spec.kind is int:
        if not (type(value) is int and 1 <= value <= MAX_NUMBER):
            details = {"key": key, "value": str(value), "most": MAX_NUMBER}
            raise InputError(text("question.set_number", **details))
        return value
    if spec.kind is float:
        if type(value) not in (int, float) or not 0 < cast(float, value) <= 1:
            raise InputError(text("question.set_share", key=key, value=str(value)))
        return value
    if spec.validate is not None:
        spec.validate(str(value))
    return str(value)


def lengths(result: Result) -> list[int]:
    """Return the length of the longest row in each step's longest batch, in tokens."""
    batches = (step.batch for step in result.capture.all(Step) if step.batch)
    return [batch.longest_row or batch.length for batch in batches]


def without_effect(job: Job, result: Result) -> list[str]:
    """Return the names of the changes that did not reach the job, or that the job undid."""
    applied = {record.key for record in result.capture.all(Applied)}
    _, for_the_agent = job.split(job.changes)
    run = ObservedRun(result.setup, max(lengths(result), default=0), len(result.usages))
    return [
        key
        for key, value in job.changes.items()
        if (key in for_the_agent and key not in applied)
        or (key in SETTINGS and not SETTINGS[key].took_effect(run, value))
    ]


def no_effect(key: str, value: object) -> Text:
    """Return the message for a change that had no effect, with near names if its key is unknown."""
    if key in SETTINGS:
        return text("question.set_no_effect", key=key, value=str(value))
    nearest = difflib.get_close_matches(key, [*SETTINGS, *ALIASES], n=3) or list(SETTINGS)
    return text("question.set_unknown", key=key, nearest=nearest)
