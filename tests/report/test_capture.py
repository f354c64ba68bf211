"""Every report asks a capture the same questions, and gets the same answers."""

import json

import pytest
from explain.made import WHOLE, answer

from oomcast.common.capture.file import Capture, Writer
from oomcast.common.capture.guard import GuardEvent
from oomcast.common.capture.job import Ended, Note, Started
from oomcast.common.capture.memory import Failure, Moment, Step, Usage
from oomcast.common.messages.text import text
from oomcast.frontend.plan.verdict import judge
from oomcast.frontend.report import run
from oomcast.frontend.report.html.run import to_html

GIB = 2**30


def failure(gpu, steps_done, phase):
    return Failure(gpu, steps_done, GIB, Moment(steps_done + 1, phase, 22 * GIB, 24 * GIB))


def stored(tmp_path, *records):
    path = tmp_path / "capture.jsonl"
    Writer(path).close()
    with path.open("a") as file:
        file.writelines(json.dumps(record) + "\n" for record in records)
    return Capture.load(path)


def test_a_restarted_job_is_judged_diagnosed_and_drawn_by_the_same_failure():
    earlier, last = failure(0, 2, "evaluation"), failure(0, 7, "optimizer")
    steps = [Step(number, GIB, GIB, GIB, GIB) for number in range(1, 8)]
    usage = Usage(0, 24 * GIB, GIB, GIB, GIB, GIB)
    records = [Started("run", ["train"]), *steps, earlier, last, failure(1, 9, "forward"), usage]
    capture = Capture(records=[*records, Ended(1)])

    result, fields = judge(capture), run.to_json(capture)

    assert capture.first_failure() is result.failure is last
    assert result.cause == fields["cause"] == "optimizer"
    assert fields["oom"]["steps_done"] == 7
    assert str(text("html.fails_here", step=8)) in to_html(capture)


@pytest.mark.parametrize("out_of_memory", [True, False])
def test_a_stop_says_itself_whether_memory_ran_out(out_of_memory):
    event = GuardEvent("stopped", text("run.finished_unseen"), out_of_memory=out_of_memory)

    assert run.ran_out(Capture(records=[event, Ended(1)])) == out_of_memory


@pytest.mark.parametrize(("id", "ran_out"), [("guard.stopped", True), ("guard.stopped_by", False)])
def test_a_stop_that_the_first_release_wrote_keeps_its_meaning(tmp_path, id, ran_out):
    event = {"record": "GuardEvent", "kind": "stopped", "text": {"id": id, "values": {}}}

    assert run.ran_out(stored(tmp_path, event, {"record": "Ended", "exit_code": 1})) == ran_out


def test_a_value_from_a_later_release_is_kept(tmp_path):
    capture = stored(tmp_path, {"record": "Note", "kind": "omen", "text": {"id": "a"}})

    assert (capture.last(Note).kind, capture.damaged) == ("omen", 0)


@pytest.mark.parametrize("language", ["en", "zh"])
def test_explain_reads_the_cause_that_run_printed(capsys, language):
    run.print_summary(Capture(records=[failure(0, 7, "checkpoint"), Ended(1)]), language)

    assert answer(WHOLE + "\n" + capsys.readouterr().out)["causes"][0]["id"] == "checkpoint"


@pytest.mark.parametrize(
    "record",
    [
        {"record": "Note", "kind": "finding", "text": "a sentence"},
        {"record": "Crash", "type": "KeyError", "message": ["a list"]},
        {"record": "Coverage", "steps": None},
        {"record": "Coverage", "total_steps": "many"},
        {"record": "Coverage", "steps": float("inf")},
    ],
)
def test_a_field_of_the_wrong_form_counts_as_damage(tmp_path, record):
    assert stored(tmp_path, record).damaged == 1


def test_a_whole_number_that_was_rewritten_with_a_point_is_whole(tmp_path):
    capture = stored(tmp_path, {"record": "Ended", "exit_code": 3.0})

    assert str(capture.last(Ended).exit_code) == "3"


@pytest.mark.parametrize("reserved", [60, 66])
def test_reserved_memory_above_the_limit_is_explained(reserved):
    usage = Usage(0, 64 * 2**20, *[50 * 2**20, reserved * 2**20] * 2)

    lines = run.summary(Capture(records=[usage, Ended(0)]))

    assert (text("plan.whole_pages") in lines) == (reserved > 64)
