"""Jobs that generate their batches: their shapes, their replay and their reward functions."""

import select
import socket

import pytest
from forecast.test_replay import figures, uneven

from oomcast.common.capture.engine import EngineBudget
from oomcast.common.capture.job import Crash, Note, Setup
from oomcast.common.capture.memory import Coverage, Step, Usage

WITH_VLLM = {"OOMCAST_VLLM": "0.29.0"}
COLOCATED = {"use_vllm": True, "vllm_mode": "colocate"}
MIB = 2**20
CASES = {
    "accumulation": {"gradient_accumulation_steps": 2, "per_device_train_batch_size": 2},
    "a reference and a reward model": {"beta": 0.1, "reward": "model"},
    "a rollout for several steps": {"num_iterations": 2, "steps_per_generation": 2},
    "several rollouts in a step": {
        "gradient_accumulation_steps": 2,
        "steps_per_generation": 1,
        "per_device_train_batch_size": 2,
    },
    "evaluation": {"eval_strategy": "steps", "eval_steps": 10, "evaluated": uneven(1, 24)},
    "an odd limit": {"max_completion_length": 45},
    "an engine": {**COLOCATED, "lora": False},
    "a sleeping engine": {**COLOCATED, "vllm_enable_sleep_mode": True},
    "a server": {"use_vllm": True, "vllm_mode": "server"},
    "RLOO": {"algorithm": "RLOO"},
    "online DPO": {"algorithm": "OnlineDPO", "per_device_train_batch_size": 2},
}


def said(capture):
    return {note.text.id for note in capture.all(Note)}


@pytest.mark.parametrize(("seed", "name"), list(enumerate(CASES)))
def test_replay_equals_executing_every_step(forecast, seed, name):
    options = {"lengths": uneven(seed, 80), "env": WITH_VLLM, **CASES[name]}
    executed = forecast("online_rl", {"every_step": True}, **options)
    replayed = forecast("online_rl", **options)

    coverage = replayed.last(Coverage)
    assert executed.last(Coverage).executed == coverage.steps == coverage.total_steps >= 40
    assert coverage.executed < 0.75 * coverage.steps and replayed.launches == 1
    assert figures(replayed) == figures(executed)
    assert not replayed.notes("guess")


@pytest.mark.parametrize(
    "options",
    [{}, COLOCATED, {"mask_truncated_completions": True}],
    ids=["plain", "vllm", "masked"],
)
def test_the_shape_is_the_one_that_the_model_gets(forecast, options):
    lengths = [20] * 30 + [300] + [20] * 9
    capture = forecast("online_rl", env=WITH_VLLM, lengths=lengths, beta=0.1, **options)

    usage = capture.last(Usage)
    batch = max((step.batch for step in capture.all(Step)), key=lambda batch: batch.length)
    assert batch.shapes == {"input_ids": [4, 348], "rollout": [2, 2, 300, 48]}
    assert batch.rows[0] == 30
    assert capture.seen["longest"] == [4, 348]
    assert usage.phase_peaks.keys() >= {"generation", "reference", "forward", "backward"}
    assert max(usage.phase_peaks.values()) == pytest.approx(usage.needed_allocated, abs=MIB)


def test_leaping_to_the_last_tokens_needs_what_generating_them_all_does(forecast):
    sizes = {"num_hidden_layers": 2, "num_key_value_heads": 4, "intermediate_size": 64}
    options = {"lengths": [4] * 4, "sizes": sizes | {"vocab_size": 400}, "max_steps": 1}
    options |= {"per_device_train_batch_size": 8, "max_completion_length": 150}
    leaping = forecast("online_rl", **options)
    turning = forecast("online_rl", every_token=True, **options)

    peaks = [capture.last(Usage).phase_peaks["generation"] for capture in (leaping, turning)]
    assert peaks[0] == pytest.approx(peaks[1], rel=0.002)
    assert "forecast.decoding" in said(leaping) - said(turning)


def test_completions_end_at_the_engines_limit(forecast):
    options = {"lengths": [100] * 4, "vllm_max_model_length": 128, **COLOCATED}
    capture = forecast("online_rl", env=WITH_VLLM, **options)

    assert capture.last(Step).batch.shapes["rollout"] == [2, 2, 100, 28]
    assert capture.seen["longest"] == [4, 128]


def test_a_sleeping_engine_leaves_the_update_its_memory(forecast):
    options = {"lengths": [30] * 8, "env": WITH_VLLM, **COLOCATED}
    awake = forecast("online_rl", **options)
    asleep = forecast("online_rl", vllm_enable_sleep_mode=True, **options)

    budget = awake.last(EngineBudget)
    before, after = (capture.last(Usage).phase_peaks for capture in (awake, asleep))
    freed = budget.weights + budget.kv_cache
    assert before["backward"] - after["backward"] == pytest.approx(freed, abs=2 * MIB)
    assert before["generation"] == pytest.approx(after["generation"], abs=2 * MIB)
    assert asleep.last(Setup).engine_sleep and not awake.last(Setup).engine_sleep


@pytest.mark.parametrize(
    ("reward", "note"), [("strict", "virtual.reward_raised"), ("slow", "virtual.slow_reward")]
)
def test_a_reward_function_cannot_end_or_slow_the_forecast(forecast, reward, note):
    capture = forecast("online_rl", lengths=[20] * 8, reward=reward)

    assert capture.last(Coverage).steps == 4 and not capture.all(Crash)
    assert capture.seen["reward_calls"] == 1
    assert note in said(capture) and not capture.notes("guess")


def test_invented_text_is_sent_to_no_judge(forecast):
    with socket.create_server(("127.0.0.1", 0)) as judge:
        port = judge.getsockname()[1]
        capture = forecast("online_rl", lengths=[20] * 4, reward="remote", port=port)

        assert select.select([judge], [], [], 0)[0] == []
    assert capture.last(Coverage).steps == 2 and "virtual.reward_raised" in said(capture)


def test_a_reward_function_that_uses_the_gpu_is_counted(forecast):
    plain, judged = (
        forecast("online_rl", lengths=[20] * 8, reward=reward) for reward in ("plain", "judged")
    )

    extra = judged.last(Usage).needed_allocated - plain.last(Usage).needed_allocated
    assert extra == pytest.approx(8192 * 8192 * 4, abs=2 * MIB)


def test_a_reward_function_that_cannot_be_called_still_ends_the_job(forecast):
    capture = forecast("online_rl", lengths=[20] * 4, reward="misnamed", ending="TypeError")

    assert "missing 1 required positional argument: 'answers'" in capture.output
    assert not capture.last(Coverage).steps


def test_a_rollout_of_the_scripts_own_is_no_worst_case(forecast):
    capture = forecast("online_rl", lengths=[20] * 4, own_rollout=True)

    assert "virtual.several_turns" in [note.text.id for note in capture.notes("guess")]
