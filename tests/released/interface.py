"""Reads the parts of oomcast that other people's programs depend on."""

import inspect
import json
import re
import string
import subprocess
from pathlib import Path

from explain.made import WHOLE
from small_tokenizer import small_tokenizer

import oomcast

COMMANDS = ("plan", "explain", "scan", "run", "report", "gpus", "env")
# The values under these keys are dictionaries whose own keys depend on the input or the machine.
OPEN_ENDED = ("packages",)


def run(*words, **options):
    return subprocess.run(["oomcast", *map(str, words)], capture_output=True, text=True, **options)


def flags():
    """For each command, every option in its `--help`, and whether that option takes a value."""
    found = {}
    for command in ("", *COMMANDS):
        page = run(*command.split(), "--help").stdout.partition("Options:")[2]
        found[command] = {
            name: bool(value)
            for names, value in re.findall(r"^  (-[\w-]+(?:(?:,| /) -[\w-]+)*)( \S+)?", page, re.M)
            for name in re.findall(r"-[\w-]+", names)
        }
    return found


def signatures():
    """For each public function and method, its parameters: name, kind and default."""
    public = {name: getattr(oomcast, name) for name in ("plan", "explain", "scan", "GuardCallback")}
    public |= {"Guard": oomcast.Guard, "Guard.backward": oomcast.Guard.backward}
    public |= {"Answer.html": oomcast.Answer.html}
    return {
        name: [
            [each.name, each.kind.name, _default(each)]
            for each in inspect.signature(function).parameters.values()
        ]
        for name, function in public.items()
    }


def _default(parameter):
    if parameter.default is parameter.empty:
        return "none given"
    return "a function" if callable(parameter.default) else repr(parameter.default)


def field_paths(value, path=""):
    """Every field of a JSON value, as `a.b[].c`."""
    if isinstance(value, list):
        return {found for item in value for found in field_paths(item, f"{path}[]")}
    if not isinstance(value, dict) or path.endswith(OPEN_ENDED):
        return {path}
    return {path}.union(*(field_paths(item, f"{path}.{key}") for key, item in value.items()))


def answers(folder):
    """The exit code and JSON fields of the commands that write no capture."""
    folder = Path(folder)
    small_tokenizer().save_pretrained(folder / "model")
    sizes = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1}
    (folder / "model/config.json").write_text(json.dumps({"model_type": "llama", **sizes}))
    (folder / "train.log").write_text(WHOLE, encoding="utf-8")
    rows = [json.dumps({"text": " the" * count}) for count in [*range(5, 45), 900]]
    (folder / "rows.jsonl").write_text("\n".join(rows))
    (folder / "broken.jsonl").write_text("\n".join([*rows, '{"text": ']))
    questions = (
        "explain train.log",
        "explain rows.jsonl",
        "scan rows.jsonl --model ./model --cutoff 100 --output short.jsonl",
        "scan rows.jsonl --model ./model --gpu 4090",
        "scan broken.jsonl --model ./model",
        "plan --gpu no-such-gpu",
        "report train.log",
        "gpus",
        "env",
    )
    found = {}
    for question in questions:
        done = run(*question.split(), "--json", "-", cwd=folder)
        fields = sorted(field_paths(json.loads(done.stdout or "{}")) - {""})
        found[question] = {"exit_code": done.returncode, "fields": fields}
    return found


def message_fields(sentence):
    return sorted({name for _, name, _, _ in string.Formatter().parse(sentence) if name})
