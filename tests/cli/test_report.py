"""`oomcast report`, on whole, cut-off, damaged and newer captures."""

import json
import re
from pathlib import Path

import pytest
from report import recorded

from oomcast.common.capture.file import Capture
from oomcast.common.messages import MESSAGES
from oomcast.frontend.plan.verdict import judge
from oomcast.frontend.report.html import plan, run

# Written by a real forecast in format version 1. Every later release must open it.
VERSION_1 = Path(__file__).parents[2] / "examples" / "capture.jsonl"


def test_a_version_1_capture_opens_whole(oomcast):
    capture, lines = Capture.load(VERSION_1), VERSION_1.read_bytes().splitlines()
    answer = json.loads(oomcast("report", VERSION_1, "--json", "-").stdout)

    assert json.loads(lines[0])["version"] == 1
    assert sum(map(len, capture._by_kind.values())) == len(lines) - 1
    assert (answer["verdict"], answer["cause"]) == ("oom", "long-batch")
    assert answer["fixes"]
    assert set(re.findall(r'"id":"(\w+\.[\w-]+)"', VERSION_1.read_text())) <= MESSAGES.keys()


def test_a_newer_capture_is_refused_with_the_remedy(oomcast, tmp_path):
    (tmp_path / "new").write_bytes(
        VERSION_1.read_bytes().replace(b'"version":1', b'"version":9', 1)
    )

    done = oomcast("report", tmp_path / "new")

    assert done.returncode == 2
    assert done.stderr.endswith("Upgrade oomcast.\n")


@pytest.mark.parametrize(
    "data",
    [b"", b'{"format":"oomc', b"\xff\xfe\0\1", b"[1]\n", pytest.param(b"[" * 9999, id="nested")],
)
def test_another_file_is_named_as_no_capture(oomcast, tmp_path, data):
    (tmp_path / "other").write_bytes(data)

    done = oomcast("report", tmp_path / "other")

    assert (done.returncode, "is not an oomcast capture" in done.stderr) == (2, True)


def test_a_capture_cut_anywhere_gives_a_page_and_never_says_that_it_fits(tmp_path):
    lines = VERSION_1.read_bytes().splitlines(keepends=True)
    kinds = [json.loads(line).get("record") for line in lines]
    for count in (n for n in range(1, len(lines)) if kinds[n] != kinds[n - 1]):
        (tmp_path / "cut").write_bytes(b"".join(lines[:count]) + lines[count][:20])
        capture = Capture.load(tmp_path / "cut")

        assert not judge(capture).fits
        assert "</html>" in plan.to_html(judge(capture)) + run.to_html(capture)


@pytest.mark.parametrize(("mode", "words"), [("plan", "UNKNOWN"), ("run", "stops after")])
def test_a_cut_off_capture_says_so(oomcast, tmp_path, mode, words):
    path = recorded.write(tmp_path / "job", mode=mode)
    path.write_bytes(path.read_bytes()[:9000])

    done = oomcast("report", path, "--html", tmp_path / "page")

    assert (done.returncode, words in done.stdout) == (0, True)
    assert 'data-name="steps"' in (tmp_path / "page").read_text("utf-8")
    assert "no timeline of a step" in oomcast("report", path, "--snapshot", tmp_path / "s").stderr


def test_a_record_with_values_of_the_wrong_type_counts_as_damage(oomcast, tmp_path):
    path = recorded.write(tmp_path / "job")
    path.write_bytes(path.read_bytes().replace(b'"step":5,', b'"step":"five",'))

    done = oomcast("report", path, "--html", tmp_path / "page")

    assert (done.returncode, "1 line(s)" in done.stderr) == (0, True)


@pytest.mark.parametrize("depth", [600, 100_000])
def test_a_deeply_nested_line_counts_as_damage(oomcast, tmp_path, depth):
    path = recorded.write(tmp_path / "job")
    text = '{"id":"plan.sentence","values":{"words":' + "[" * depth + "]" * depth + "}}"
    with path.open("a") as file:
        file.write('{"record":"Note","kind":"finding","text":' + text + "}\n")

    done = oomcast("report", path, "--json", "-")

    assert (done.returncode, "1 line(s)" in done.stderr) == (0, True)
