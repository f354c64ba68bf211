"""What the progress bar says of a forecast's phase and of the time that is left."""

from oomcast.common.capture.file import Capture
from oomcast.common.capture.job import Work
from oomcast.common.capture.memory import Coverage
from oomcast.frontend.report.progress import Status


def test_it_follows_a_forecast_from_its_imports_to_its_end():
    status, capture = Status(time_budget=120), Capture(None)

    def at(now, *records):
        capture.add(*records)
        return str(status.describe(capture, now))

    assert at(0) == "importing and reading data"
    assert at(5, Work()) == "loading the model"
    assert at(10, Coverage(1, 1003, executed=1)) == "executing steps, 120 s of budget left"
    assert at(12, Coverage(3, 1003, executed=3)) == "executing steps, 118 s of budget left"
    assert at(22, Coverage(503, 1003, executed=4)) == "replaying steps, about 10 s left"
    assert at(30, Coverage(1003, 1003, executed=5)) == "finishing"


def test_a_run_of_unknown_length_has_only_its_budget():
    status, capture = Status(time_budget=60), Capture(None)
    for now, steps in ((0, 1), (20, 500)):
        capture.add(Coverage(steps, None, executed=1))
        words = status.describe(capture, now)

    assert words.render("zh") == "重放训练步，时间预算还剩 40 秒"
