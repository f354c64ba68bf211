"""A job that changes in the middle of its run is forecast as if every step had been executed."""

import pytest
import random_jobs

from oomcast.common.capture.changes import Change
from oomcast.common.capture.job import Note
from oomcast.common.capture.memory import Coverage, Leak, Usage
from oomcast.frontend.plan.verdict import judge
from oomcast.frontend.report.plan_json import to_json

EVEN = [192] * 4 * 50


def both(forecast, job, **options):
    return [forecast(job, {"every_step": every}, **options) for every in (False, True)]


def needed(capture):
    return capture.last(Usage).needed_allocated


def changes(capture):
    return [(change.kind, change.earliest, change.step) for change in capture.all(Change)]


def notes(capture):
    return [note.text.id for note in capture.all(Note)]


@pytest.mark.parametrize("seed", [4, 5, 10, 21, 113, 157])
def test_a_job_that_changes_at_random_gets_the_answer_of_every_step(forecast, seed):
    ours, truth = map(random_jobs.outcome, random_jobs.compare(forecast, seed))

    assert ours.matches(truth)


@pytest.mark.parametrize(
    ("job", "change", "kind"),
    [
        ("changing_loop", "unfreeze", "trainable"),
        ("changing_loop", "other optimizer", "optimizer"),
        ("changing_loop", "more passes", "step"),
        ("changing_loop", "keeps logits", "kept"),
        ("changing_trainer", "no checkpointing", "step"),
        ("changing_trainer", "heavy once", "occasional"),
    ],
)
def test_the_report_says_what_changed_and_at_which_step(forecast, job, change, kind):
    ours, truth = both(forecast, job, lengths=EVEN, steps=50, changes={change: 33})

    assert changes(ours) == [(kind, 33, 33)]
    assert needed(ours) == needed(truth)
    assert ours.last(Coverage).executed < 45
    answer = to_json(judge(ours))
    assert answer["changes"][0]["step"] == 33
    assert any("tep 33" in finding for finding in answer["findings"])


def test_a_change_with_no_sign_is_narrowed_down_in_a_long_run(forecast):
    options = {"lengths": [192] * 4 * 900, "steps": 900, "changes": {"deeper": 617}}
    capture = forecast("changing_loop", **options)

    assert changes(capture) == [("step", 617, 617)]
    assert capture.last(Coverage).executed < 90


def test_a_change_in_the_last_step_of_a_loop_of_unknown_length_is_seen(forecast):
    options = {"lengths": EVEN, "steps": 37, "changes": {"deeper": 37}, "loader": False}
    ours, truth = both(forecast, "changing_loop", **options)

    assert needed(ours) == needed(truth)


def test_a_sample_from_before_an_early_change_does_not_hide_it(forecast):
    # Only the third batch is long, and with no loader no check can execute it ahead of its turn.
    lengths = [256 if row // 4 == 2 else 40 + 3 * (row // 4) for row in range(4 * 30)]
    options = {"lengths": lengths, "steps": 45, "changes": {"deeper": 6}, "loader": False}
    ours, truth = both(forecast, "changing_loop", **options)

    assert needed(ours) == needed(truth)


@pytest.mark.parametrize("job", ["changing_loop", "changing_trainer"])
def test_a_job_that_never_changes_is_launched_once(forecast, job):
    capture = forecast(job, lengths=EVEN, steps=100, changes={})

    assert (capture.launches, changes(capture)) == (1, [])
    assert capture.last(Coverage).executed < 22


@pytest.mark.parametrize("every", [1, 5])
def test_two_networks_that_take_turns_are_no_change(forecast, every):
    ours, truth = both(forecast, "adversarial_loop", steps=60, every=every)

    assert (needed(ours), changes(ours)) == (needed(truth), [])
    assert ours.last(Coverage).executed < 40


@pytest.mark.parametrize(
    ("job", "options"),
    [
        ("changing_loop", {"lengths": EVEN, "steps": 50, "changes": {"longer data": 33}}),
        ("changing_trainer", {"lengths": EVEN, "steps": 50, "changes": {"longer data": 33}}),
        ("streaming_loop", {"longer_from": 15}),
    ],
)
def test_batches_that_were_read_ahead_do_not_hide_a_curriculum(forecast, job, options):
    ours, truth = both(forecast, job, **options)

    assert needed(ours) == needed(truth)
    assert "forecast.data_changes" in notes(ours)


def test_a_change_between_epochs_needs_no_second_launch(forecast):
    capture = forecast("changing_loop", lengths=EVEN, steps=100, changes={"new model": 51})

    assert (capture.launches, changes(capture)) == (1, [("optimizer", 51, 51)])


def test_a_model_that_counts_its_passes_is_never_skipped(forecast):
    options = {"lengths": EVEN, "steps": 30, "changes": {"counted passes": 25}}
    capture = forecast("changing_trainer", **options)

    assert changes(capture) == [("step", 25, 25)]
    assert "forecast.counter" in notes(capture)


def test_a_leak_that_begins_late_is_measured_from_its_beginning(forecast):
    capture = forecast("changing_loop", lengths=EVEN, steps=100, changes={"keeps logits": 60})

    assert capture.last(Leak).bytes_per_step == pytest.approx(4 * 192 * 2000 * 4, rel=0.05)


def test_a_loss_that_needs_a_hook_is_still_checked(forecast):
    ours, truth = both(forecast, "hooked_trainer", steps=50)

    assert changes(ours) == [("step", 30, 30)]
    assert needed(ours) == needed(truth)


@pytest.mark.parametrize(
    ("options", "verdict"),
    [
        ({"stock": True, "lengths": [64] * 40}, "fits"),
        ({"stock": False, "lengths": [64] * 40}, "tight"),  # Its own loss may change at any step.
        ({"stock": True, "lengths": [64] * 9000 + [400] * 2}, "tight"),  # That row was not read.
    ],
)
def test_a_run_that_is_cut_short_fits_only_if_the_rest_cannot_be_heavier(
    forecast, options, verdict
):
    request = {"time_budget": 5.0}
    order = {"train_sampling_strategy": "sequential", "max_steps": 10**6}
    capture = forecast("trainer", request, **options, **order, logging_steps=10**6)

    assert capture.last(Coverage).cut_short
    assert judge(capture).verdict == verdict
