"""What a forecast says of failures, leaks, ranks, order and time."""

import pytest

from oomcast.common.capture.job import Note
from oomcast.common.capture.memory import Coverage, Failure, Leak, Step, Timeline, Usage

MIB = 2**20
LIMIT = {"memory_limit": 240 * MIB}
HURRIED = {"time_budget": 0.0}


def with_outliers(count, *rows):
    lengths = [40 + row * 7 % 50 for row in range(count)]
    return [2000 + row if row in rows else length for row, length in enumerate(lengths)]


def said(capture):
    return [note.text.id for note in capture.all(Note)]


@pytest.mark.parametrize("request_", [LIMIT, {**LIMIT, "screen": True}])
def test_the_long_row_and_its_step_are_named(forecast, request_):
    lengths = with_outliers(160, 61, 100, 131)
    capture = forecast("trainer", request_, lengths=lengths, train_sampling_strategy="sequential")

    failure, usage = capture.last(Failure), capture.last(Usage)
    assert usage.peak.batch.rows == [131, 130]
    assert usage.peak_reserved <= usage.limit < usage.needed_allocated
    assert capture.last(Coverage).executed < 15
    if not request_.get("screen"):
        assert (failure.steps_done, failure.later_failures) == (30, 2)
        assert failure.moment.batch.rows == [61, 60]
        assert [step.step for step in capture.all(Step) if step.fails] == [31, 51, 66]
        assert [2, 2061, 3000] in [tensor.shape for tensor in failure.moment.tensors]
        assert sum(failure.moment.breakdown.values()) == failure.moment.allocated
        assert capture.last(Timeline).step == 31


@pytest.mark.parametrize("first", [161, 387])  # in the middle of a turn, and after the last turn
def test_a_late_failure_is_executed_though_replay_runs_in_turns(forecast, first):
    lengths = with_outliers(420, first, *range(first + 2, first + 20, 2))
    capture = forecast("trainer", LIMIT, lengths=lengths, train_sampling_strategy="sequential")

    failure = capture.last(Failure)
    assert (failure.steps_done, failure.later_failures) == (first // 2, 9)
    # Only a batch that was executed has its tensors' shapes.
    assert [2, 2000 + first, 3000] in [tensor.shape for tensor in failure.moment.tensors]


def test_another_ranks_longest_batch_is_executed_in_a_run_that_ends_with_its_warm_up(forecast):
    ranks = {"WORLD_SIZE": "2", "RANK": "0", "LOCAL_RANK": "0"}
    options = {"gradient_accumulation_steps": 5, "train_sampling_strategy": "sequential"}
    capture = forecast("trainer", {}, ranks, lengths=with_outliers(60, 2, 38), **options)

    assert capture.last(Coverage).steps == 3
    assert "forecast.unbounded" not in said(capture)
    fullest = max(capture.all(Usage), key=lambda usage: usage.needed_allocated)
    assert (fullest.gpu, fullest.peak.batch.rows[0]) == (1, 38)


def test_the_rank_that_fails_first_is_named(forecast):
    lengths = with_outliers(200, 85, 150)
    capture = forecast("loop", LIMIT, {"WORLD_SIZE": "2"}, lengths=lengths, loader="sharded")

    failures = {failure.gpu: failure for failure in capture.all(Failure)}
    assert {gpu: failure.steps_done for gpu, failure in failures.items()} == {0: 37, 1: 21}
    assert failures[1].moment.batch.rows[0] == 85


@pytest.mark.parametrize(
    ("job", "options", "holder"),
    [
        ("trainer", {"keep": 0}, "KeepingTrainer.history (list)"),
        ("loop", {"leak": True}, "kept (list)"),
    ],
)
def test_a_leak_is_measured_and_its_holder_named(forecast, job, options, holder):
    options = {"lengths": [512] * 120, **options}
    capture, executed = (forecast(job, {**LIMIT, "every_step": e}, **options) for e in (0, 1))

    leak = capture.last(Leak)
    assert leak.holder == holder
    assert leak.bytes_per_step == pytest.approx(2 * 512 * 3000 * 2, rel=0.1)
    assert "modeling_mistral.py" in leak.tensor.site
    assert leak.fatal_step == executed.last(Failure).steps_done + 1 > 20


def test_a_history_of_bounded_length_is_no_leak(forecast):
    capture = forecast("trainer", lengths=[256] * 160, keep=30)

    levels = [step.allocated for step in capture.all(Step)]
    assert capture.last(Leak) is None
    assert levels[5] < levels[29] and levels[40] == pytest.approx(levels[70], rel=0.02)


def test_evaluation_fails_at_the_step_that_it_follows(forecast):
    options = {"eval_strategy": "steps", "eval_steps": 25, "save_strategy": "epoch"}
    capture = forecast("trainer", LIMIT, lengths=[32] * 80, evaluated=[256] * 160, **options)

    failure = capture.last(Failure)
    assert (failure.steps_done, failure.moment.phase) == (25, "evaluation")
    assert capture.last(Coverage).phases == ["training", "evaluation", "saving"]


def test_a_resumed_job_starts_from_its_step(forecast):
    options = {"train_sampling_strategy": "sequential", "resume": 20}
    capture = forecast("trainer", LIMIT, lengths=with_outliers(120, 10, 90), **options)

    coverage = capture.last(Coverage)
    assert (coverage.first_step, coverage.steps, coverage.total_steps) == (21, 40, 60)
    assert capture.last(Failure).steps_done == 45


@pytest.mark.parametrize("workers", [0, 1])
def test_a_seeded_shuffle_has_the_order_that_it_has_on_the_cpu(forecast, workers):
    options = {"lengths": list(range(8, 68)), "epochs": 3, "workers": workers, "seed": 7}
    real, capture = forecast("loop", None, device="cpu", **options), forecast("loop", **options)

    assert [step.batch.shapes["input_ids"] for step in capture.all(Step)] == real.seen
    assert capture.last(Coverage).order_known


def test_a_shuffle_with_no_seed_is_said_to_be_unknown(forecast):
    assert not forecast("loop", lengths=[16] * 8, seed=None).last(Coverage).order_known


def test_endless_data_is_cut_short_and_says_so(forecast):
    capture = forecast("loop", HURRIED, lengths=[16, 24, 32], loader="endless")

    coverage = capture.last(Coverage)
    assert coverage.finished and coverage.cut_short and coverage.total_steps is None
    assert "forecast.cut_short" in said(capture)


def test_a_trainer_that_is_out_of_time_still_evaluates_and_saves(forecast):
    options = {"eval_strategy": "epoch", "save_strategy": "epoch", "evaluated": [16] * 4}
    coverage = forecast("trainer", HURRIED, lengths=[16] * 400, **options).last(Coverage)

    assert coverage.cut_short and coverage.steps < coverage.total_steps == 200
    assert coverage.phases == ["training", "evaluation", "saving"]


@pytest.mark.parametrize(("accumulation", "step"), [(1, 76), (2, 38)])
def test_another_ranks_long_batch_counts_although_time_ran_out_before_it(
    forecast, accumulation, step
):
    ranks = {"WORLD_SIZE": "2", "RANK": "0", "LOCAL_RANK": "0"}
    options = {"lengths": with_outliers(400, 302), "train_sampling_strategy": "sequential"}
    options["gradient_accumulation_steps"] = accumulation
    capture = forecast("trainer", {"time_budget": 1000.0}, ranks, out_of_time_at=8, **options)

    coverage = capture.last(Coverage)
    assert coverage.cut_short and coverage.steps < step <= coverage.read_step
    assert "forecast.unbounded" not in said(capture)
    fullest = max(capture.all(Usage), key=lambda usage: usage.needed_allocated)
    assert (fullest.gpu, fullest.peak.step, fullest.peak.batch.rows[0]) == (1, step, 302)


def test_a_long_batch_that_was_read_ahead_is_executed_before_time_runs_out(forecast):
    options = {"lengths": with_outliers(400, 302), "train_sampling_strategy": "sequential"}
    capture = forecast("trainer", {"time_budget": 1000.0}, out_of_time_at=3, stock=True, **options)

    assert capture.last(Coverage).cut_short
    assert "forecast.unbounded" not in said(capture)


@pytest.mark.parametrize(("goal", "steps"), [({"cover_step": 40}, 40), ({"read_step": 40}, 8)])
def test_the_forecast_of_a_fix_goes_on_until_it_reaches_the_failure(forecast, goal, steps):
    request = {"time_budget": 1000.0, **goal}
    capture = forecast("trainer", request, lengths=with_outliers(400), out_of_time_at=8)

    assert steps <= capture.last(Coverage).steps <= steps + 2


@pytest.mark.parametrize("ending", ["exit", "error"])
def test_a_failure_is_reported_however_the_job_ends(forecast, ending):
    capture = forecast("loop", LIMIT, lengths=with_outliers(8, 5), loader="ordered", ending=ending)

    assert capture.last(Failure).steps_done == 2
    assert capture.last(Coverage).finished


def test_a_job_that_only_loads_gets_a_usage_for_each_gpu(forecast):
    capture = forecast("load", {"gpus": 2, "memory_limit": 100 * MIB}, gpus=2)

    assert [usage.needed_allocated // MIB for usage in capture.all(Usage)] == [64, 128]
    assert (capture.last(Failure).gpu, capture.last(Failure).moment.phase) == (1, "setup")


def test_a_process_that_never_uses_the_gpu_writes_no_forecast(forecast):
    assert forecast("nothing").all(Coverage) == []


@pytest.mark.parametrize("options", [{}, {"window": 64}, {"num_beams": 2}])
def test_a_hurried_generation_needs_what_a_whole_one_does(forecast, options):
    options = {"max_new_tokens": 100, **options}
    capture, whole = (forecast("generate", {"every_step": e}, **options) for e in (False, True))

    assert capture.last(Usage).needed_allocated == whole.last(Usage).needed_allocated
    assert "forecast.decoding" in said(capture)
    assert "generation" in capture.last(Coverage).phases


@pytest.mark.parametrize(
    "names", [("trainer", "trainer"), ("trainer", "loop"), ("loop", "trainer", "loop")]
)
def test_the_steps_of_several_trainings_are_added_up(forecast, names):
    trainings = [(name, {"lengths": [64] * 4 * (3 + at)}) for at, name in enumerate(names)]

    coverage = forecast("in_turn", trainings=trainings).last(Coverage)

    steps = sum(len(options["lengths"]) // 2 for _, options in trainings)
    assert (coverage.steps, coverage.total_steps, coverage.trainings) == (steps, steps, len(names))


@pytest.mark.parametrize("own_code", [None, 0])
def test_the_rest_is_bounded_only_if_it_is_so_in_every_training_that_was_cut(forecast, own_code):
    endless = {"lengths": [64] * 20, "max_steps": 10**6}
    trainings = [("trainer", {**endless, "stock": at != own_code}) for at in range(2)]

    coverage = forecast("in_turn", {"time_budget": 4.0}, trainings=trainings).last(Coverage)

    assert coverage.cut_short and coverage.total_steps == 2 * 10**6
    assert coverage.rest_is_bounded == (own_code is None)
