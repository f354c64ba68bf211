"""A job that catches its own OOM errors is forecast as it would really go."""

import pytest

from oomcast.agent.forecast.verify.oom_handlers import enclosing_handler
from oomcast.common.capture.changes import Recovery
from oomcast.common.capture.memory import Coverage
from oomcast.frontend.plan.verdict import judge
from oomcast.frontend.report.plan_headline import headline

LIMIT = {"memory_limit": 200 * 2**20}


@pytest.mark.parametrize("long_steps", [[8], [2, 45], [40, 41, 60]])
def test_the_steps_that_a_loop_skips_are_named(forecast, long_steps):
    capture = forecast("recovering_loop", LIMIT, long_steps=long_steps)

    recovery = capture.last(Recovery)
    assert (recovery.action, recovery.steps) == ("skips", long_steps)
    assert capture.last(Coverage).steps == 60 - len(long_steps)
    assert judge(capture).verdict == "tight"


def test_a_batch_that_is_run_again_in_parts_is_not_called_skipped(forecast):
    capture = forecast("recovering_loop", LIMIT, long_steps=[20], handling="split")

    assert "in parts of 1" in headline(judge(capture)).render("en")


@pytest.mark.parametrize(
    ("request_", "options"),
    [
        (LIMIT, {"long_steps": [20], "handling": "stop"}),
        (LIMIT, {"long_steps": list(range(20, 61))}),
        ({**LIMIT, "follows_recovery": False}, {"long_steps": [20]}),
    ],
)
def test_a_job_that_does_not_train_on_runs_out_of_memory(forecast, request_, options):
    result = judge(forecast("recovering_loop", request_, **options))

    assert (result.verdict, result.failure.steps_done) == ("oom", 19)


def test_a_trainer_lowers_its_batch_until_it_fits(forecast):
    options = {"lengths": [256] * 640, "max_steps": 30, "per_device_train_batch_size": 32}
    ours, truth = (
        forecast("trainer", {**LIMIT, "every_step": every}, auto_find_batch_size=True, **options)
        for every in (False, True)
    )

    lowered = truth.last(Recovery).batch_after
    assert 1 < lowered < 32
    assert f"lowers the batch to {lowered}" in headline(judge(ours)).render("en")
    assert ours.last(Coverage).executed < 20


@pytest.mark.parametrize(
    ("clause", "catches"),
    [
        ("except torch.cuda.OutOfMemoryError: pass", True),
        ("except (ValueError, RuntimeError): pass", True),
        ("except: pass", True),
        ("except ValueError: pass", False),
        ("except Exception: print('failed'); raise", False),
        ("finally: pass", False),
    ],
)
def test_only_a_clause_that_would_catch_the_error_is_a_handler(tmp_path, clause, catches):
    script = tmp_path / "train.py"
    script.write_text(f"try:\n    found = look()\n{clause}\n")
    names = {"look": enclosing_handler}
    exec(compile(script.read_text(), str(script), "exec"), names)

    assert (names["found"] == f"{script}:3") == catches
