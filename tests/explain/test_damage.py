"""However a log was saved or mangled, it gets the same answer or a clear message."""

import gzip
import json
import re

import pytest
from explain.made import BACKWARD, WHOLE, answer, bar, oom
from hypothesis import given, settings
from hypothesis import strategies as st

from oomcast.common.errors import InputError
from oomcast.frontend.decoding import BLOCK
from oomcast.frontend.explain.inputs import explain
from oomcast.frontend.report.explanation_text import to_markdown, to_terminal


def prefixed(prefix):
    return "".join(prefix + line for line in WHOLE.splitlines(keepends=True))


SAVED = {
    **{code: WHOLE.encode(code) for code in ("utf-16", "utf-16-le", "utf-16-be", "utf-8-sig")},
    "gbk": WHOLE.encode("gbk"),
    "crlf": WHOLE.replace("\n", "\r\n"),
    "utf-16 and crlf": WHOLE.replace("\n", "\r\n").encode("utf-16"),
    "colours": re.sub(r"(\d+\.\d+|File|Error)", "\x1b[1;36m\\1\x1b[0m", WHOLE),
    "backspaces": ("12/99 [==>...]" + "\b" * 60) * 80 + "\r" + WHOLE,
    "iso time": prefixed("2025-03-01T10:11:12.1234567Z "),
    "bracketed time": prefixed("[2025-03-01 10:11:12,345] "),
    "syslog": prefixed("Mar  1 10:11:12 node7 python[4411]: "),
    "kaggle": prefixed("412.7s 88 "),
    "ray": prefixed("\x1b[36m(RayTrainWorker pid=311)\x1b[0m "),
    "compose": prefixed("trainer-1  | "),
    "relayed": prefixed("SUBPROCESS: "),
    "quoted": prefixed("> "),
    "rank": prefixed("[rank0]: "),
}


@pytest.mark.parametrize("saved", SAVED.values(), ids=SAVED)
def test_the_answer_is_the_same(saved):
    assert answer(saved) == answer(WHOLE)


@pytest.mark.parametrize("code", ["utf-8", "utf-8-sig", "utf-16", "gbk"])
def test_a_failure_that_is_worded_in_chinese_is_read(code):
    log = (
        WHOLE.partition("Traceback")[0] + "OSError: [WinError 1455] 页面文件太小，无法完成操作。\n"
    )

    assert answer(log.encode(code, "replace"))["causes"][0]["id"] == "host-memory"


def test_colour_codes_do_not_garble_a_short_log():
    log = "训练到一半就报错了\n\x1b[32mTraceback (most recent call last):\x1b[0m\n"
    log += '  File "train.py", line 3, in <module>\nOSError: 页面文件太小，无法完成操作。\n'

    assert answer(log)["causes"][0]["id"] == "host-memory"


def test_half_a_character_does_not_hide_the_failure():
    log = ("训练开始了。\n" * 200).encode() + b" 4%|\xe2\x96\n" + WHOLE.encode()

    assert answer(log)["facts"] == answer(WHOLE)["facts"]


def test_gzip_is_read(tmp_path):
    (tmp_path / "train.log.gz").write_bytes(gzip.compress(WHOLE.encode()))

    assert explain([tmp_path / "train.log.gz"]).failures[0].causes[0].id == "logits"


def test_a_notebook_file_is_read():
    output = {"output_type": "error", "traceback": WHOLE.splitlines()}
    found = answer(json.dumps({"cells": [{"outputs": [output]}]}, indent=1))

    assert (found["causes"][0]["id"], found["facts"]) == ("logits", answer(WHOLE)["facts"])


@pytest.mark.parametrize("separator", ["\n", "\r", " "], ids=["lines", "redrawn", "one line"])
def test_a_failure_is_found_in_the_middle_of_a_long_log(separator):
    noise = ("x" * 99 + separator) * (20 * BLOCK // 100)

    assert answer(noise + oom() + noise)["facts"] == answer(oom())["facts"]


def test_a_message_is_whole_wherever_a_very_long_line_is_divided():
    expected = answer(oom())["facts"]

    assert all(answer("." * n + oom())["facts"] == expected for n in range(19_600, 20_000, 37))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "empty"),
        (b" \n\n", "empty"),
        (bytes(range(256)) * 9, "binary"),
        (b"\0" * 900, "binary"),
        (bar(900) + "{'train_runtime': 12.5}\n", "No failure was found"),
        ('{"format":"oomcast-capture","version":1}\n', "oomcast report"),
    ],
)
def test_what_cannot_be_explained_is_named(data, message):
    with pytest.raises(InputError, match=message):
        answer(data)


SCRAPS = [
    *(b"\n", b"\r", b"\0", b"\xff", b"\x1b[", b"'", b'"', b"`", b"\\", b"{", b"%", b"0", b"."),
    *(b"9" * 400, b"[rank3]: ", b"\n\n[user2]\n\n", b" 0/0 [00:00<?]", b" 0 bytes ", b"Killed\n"),
    *("²٣第〇步".encode(), b"batch_size: 0\n", b"max_length: 99999999999999\n", b"1.00 EiB"),
    *(BACKWARD.encode(), oom("0 bytes", 0, 0, 0).encode(), b"mem: 1\nmem: 2\nmem: 3\nmem: 4\n"),
]
EDITS = st.tuples(
    st.floats(0, 1), st.integers(0, 60), st.sampled_from(SCRAPS) | st.binary(max_size=4)
)


@settings(derandomize=True, max_examples=400, deadline=None, database=None)
@given(st.lists(EDITS, min_size=1, max_size=8), st.sampled_from(["en", "zh"]))
def test_damage_never_gives_a_traceback(tmp_path_factory, edits, language):
    data = bytearray((WHOLE + bar(7) + BACKWARD + oom(gpu=1)).encode())
    for place, length, scrap in edits:
        start = int(place * len(data))
        data[start : start + length] = scrap
    path = tmp_path_factory.getbasetemp() / "damaged.log"
    path.write_bytes(data)

    try:
        explanation = explain([path])
    except InputError:
        return

    assert all(1 <= len(failure.causes) <= 3 for failure in explanation.failures)
    assert "\x1b" not in to_terminal(explanation, language, 80).plain
    assert to_markdown(explanation, language).startswith("### ")
