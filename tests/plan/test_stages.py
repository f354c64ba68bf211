"""A command that runs several jobs gets a line for each, and the verdict of the worst."""

import pytest
from plan.toy import GIB

from oomcast.common.capture.file import Capture
from oomcast.common.capture.job import Crash, Ended, Process, Setup, Started, Work
from oomcast.common.capture.memory import Coverage, Failure, Moment, Usage
from oomcast.common.catalog.gpus import find_gpu
from oomcast.frontend.plan.verdict import judge
from oomcast.frontend.report.html.plan import to_html
from oomcast.frontend.report.plan_json import to_json

GPU = find_gpu("4090")
LIMIT = GPU.capacity - GPU.overhead


def job(name, gib, *more, gpus="0", **coverage):
    size = int(gib * GIB)
    failure = [Failure(0, 1, GIB, Moment(2, "forward", LIMIT, LIMIT))] if size > LIMIT else []
    return [
        Process(["/usr/bin/python", name]),
        Work(gpus, computed_on_gpu=True, made_optimizer=True, trained_on_gpu=True),
        Setup(model=name),
        *more,
        *failure,
        Usage(0, LIMIT, size, size, size, size),
        Coverage(**{"steps": 5, "total_steps": 5, "finished": True, **coverage}),
    ]


def crashed(*command):
    return [Process(["python", *command]), Crash("ImportError", "no module", site="script.py:1")]


def command(*parts, ended=None):
    """Judge the records of processes, each given in turn or as (process, records)."""
    capture = Capture(records=[Started("plan", ["bash", "all.sh"], gpu_spec=GPU)])
    for number, part in enumerate(parts, 1):
        process, records = part if isinstance(part, tuple) else (number, part)
        capture.add(*records, process=process)
    capture.add(ended or Ended(0))
    return judge(capture)


@pytest.mark.parametrize("order", [1, -1])
def test_the_largest_job_decides_wherever_it_comes(order):
    result = command(*[job("large.py", 15), job("small.py", 1)][::order])
    answer = to_json(result)

    assert (result.verdict, result.setup.model) == ("fits", "large.py")
    assert answer["gpus"][0]["needed_allocated"] == 15 * GIB
    assert [each["decides"] for each in answer["jobs"]] == [True, False][::order]
    assert "python small.py: fits, and needs 1.49 GiB" in to_html(result)


def test_a_failure_is_diagnosed_by_its_own_jobs_records():
    result = command(job("first.py", 30), job("second.py", 1))

    assert [each.verdict for each in result.jobs] == ["oom", "fits"]
    assert (result.verdict, result.fullest.needed_allocated) == ("oom", 30 * GIB)


def test_a_small_job_that_was_cut_short_weakens_the_verdict_of_a_large_one():
    result = command(job("large.py", 15), job("long.py", 1, total_steps=900, cut_short=True))

    assert (result.verdict, result.partial) == ("tight", True)
    assert "for 5 of 900 steps of job 2: needs 15.5 GiB" in to_json(result)["summary"]


def test_a_later_job_that_crashes_before_it_uses_the_gpu_counts():
    result = command(job("first.py", 15), crashed("second.py"), ended=Ended(1))

    assert [each.verdict for each in result.jobs] == ["fits", "unknown"]
    assert (result.number, result.will_crash) == (2, True)


def test_a_crash_after_a_job_that_was_cut_short_may_be_for_want_of_its_checkpoint():
    result = command(job("first.py", 1, cut_short=True), crashed("second.py"), ended=Ended(1))

    assert (result.verdict, result.will_crash) == ("unknown", False)


def test_a_driver_that_passes_a_crash_on_is_no_job():
    first = job("first.py", 1, Crash("KeyError", "'text'"))
    result = command(first, crashed("driver.py"), ended=Ended(1))

    assert (result.jobs, result.crash.type) == ([], "KeyError")


def test_quick_checks_are_no_jobs():
    probe = [Work("0"), Usage(0, LIMIT, 512, 512, 512, 512), Coverage(finished=True)]
    result = command(crashed("-c", "import flash_attn"), job("train.py", 15), probe)

    assert (result.verdict, result.jobs, result.coverage.steps) == ("fits", [], 5)


def test_a_command_that_we_stopped_may_have_more_jobs():
    result = command(job("first.py", 1), ended=Ended(0, stopped=True))

    assert (result.verdict, result.partial) == ("tight", True)


@pytest.mark.parametrize(("gpus", "verdict"), [("0", "unknown"), ("1", "fits")])
def test_jobs_that_share_a_gpu_at_once_add_up(gpus, verdict):
    first, second = job("a.py", 15), job("b.py", 15, gpus=gpus)

    assert command((1, first[:2]), (2, second), (1, first[2:])).verdict == verdict
    assert command(first, second).verdict == "fits"
