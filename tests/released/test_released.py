"""What a release promised still holds: its captures, flags, JSON fields, exit codes and API.

Each folder here was written by `freeze.py`, running the release that the folder is named after.
Sentences may be reworded, so they are compared by the figures in them.
"""

import json
import re
import shutil
from pathlib import Path

import pytest
from released import interface

from oomcast.common.capture.file import RECORDS, Capture
from oomcast.common.messages import MESSAGES

HERE = Path(__file__).parent
# The kinds of record that no release has written yet.
UNRELEASED = {
    "DebugLine", "Process", "Trait", "Work", "Change", "Recovery", "Revisit", "OldStack",
    "EngineBudget", "ShareRange", "Unsupported", "RunTime", "Tuning", "GpuComparison",
    "WithExpandableSegments", "AlikeLayers",
}  # fmt: skip
CAPTURES = sorted(HERE.glob("*/*.jsonl"))
SENTENCES = {
    "summary", "reasons", "evidence", "title", "caveats", "will_not_help", "findings",
    "assumptions", "note", "text",
}  # fmt: skip


@pytest.fixture(params=sorted(HERE.glob("*/interface.json")), ids=lambda path: path.parent.name)
def released(request):
    return json.loads(request.param.read_bytes())


def figures(sentences):
    return sorted(re.findall(r"\d+(?:[.,]\d+)*(?: [KMG]iB)?", " ".join(str(sentences).split())))


def differences(old, new, path=""):
    """Where `new` lacks or changes something of `old`. It may have further fields."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key, value in old.items():
            if key not in new:
                yield f"{path}.{key} is gone"
            else:
                yield from differences(value, new[key], f"{path}.{key}")
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for pair in zip(old, new, strict=True):
            yield from differences(*pair, path)
    elif path.rpartition(".")[2] in SENTENCES and isinstance(old, str) and isinstance(new, str):
        if figures(old) != figures(new):
            yield f"{path}: {old!r} became {new!r}"
    elif old != new:
        yield f"{path}: {old!r} became {new!r}"


def test_the_frozen_captures_hold_every_kind_of_record():
    lines = [json.loads(line) for path in CAPTURES for line in path.read_bytes().splitlines()]
    assert {line["record"] for line in lines if "record" in line} == RECORDS.keys() - UNRELEASED


@pytest.mark.parametrize("path", CAPTURES, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_a_released_capture_opens_whole_and_gives_the_same_report(path, tmp_path, monkeypatch):
    expected = json.loads(path.with_suffix(".json").read_bytes())
    capture = Capture.load(path)
    count = sum(len(capture.all(kind)) for kind in RECORDS.values())
    assert (count, capture.damaged) == (len(path.read_bytes().splitlines()) - 1, 0)

    monkeypatch.setenv("COLUMNS", "200")
    shutil.copy(path, tmp_path)
    outputs = ("--json", "answer.json", "--html", "page.html")
    terminal = interface.run("report", path.name, *outputs, cwd=tmp_path).stdout
    answer = json.loads((tmp_path / "answer.json").read_bytes())
    assert list(differences(expected["json"], answer)) == []
    assert figures(terminal) == figures(" ".join(expected["terminal"]))
    assert "</html>" in (tmp_path / "page.html").read_text("utf-8")


def test_every_stored_message_still_exists_and_needs_no_new_value(released):
    broken = [
        id
        for id, fields in released["messages"].items()
        if id not in MESSAGES
        or any(set(interface.message_fields(s)) - set(fields.split()) for s in MESSAGES[id])
    ]
    assert broken == []


def test_every_flag_is_still_there(released):
    assert list(differences(released["flags"], interface.flags())) == []


def test_every_public_function_still_takes_its_arguments(released):
    signatures = interface.signatures()
    for name, old in released["signatures"].items():
        new = signatures[name]
        positional = [each for each in old if "POSITIONAL" in each[1]]
        assert new[: len(positional)] == positional, name
        assert [each for each in old if each not in new] == [], name


def test_every_exit_code_and_json_field_is_still_there(released, tmp_path):
    answers = interface.answers(tmp_path)
    for question, old in released["answers"].items():
        answer = answers[question]
        assert answer["exit_code"] == old["exit_code"], question
        assert set(old["fields"]) - set(answer["fields"]) == set(), question
