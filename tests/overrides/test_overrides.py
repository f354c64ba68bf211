"""Each setting, changed from outside, is what a real job then runs with."""

import multiprocessing

import pytest
from overrides import jobs

from oomcast.agent.overrides.loops import TruncatingCollator
from oomcast.frontend.fixes.facts import JobFacts
from oomcast.frontend.fixes.table import FIXES
from oomcast.frontend.plan.settings import parse_changes

UNCHANGED = {"shape": (4, jobs.LENGTH), "recomputed": False, "optimizer": "AdamW", "ranks": set()}
LOADING = {"dtype": "bfloat16", "attention": "eager", "checkpointing": True}
LOADED = {"dtype": "torch.bfloat16", "attention": "eager", "recomputed": True}


@pytest.fixture(scope="module")
def fresh_process():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["transformers.trainer", "peft"])
    with context.Pool(1, maxtasksperchild=1) as pool:
        yield pool


@pytest.mark.parametrize(
    ("job", "changes", "expected"),
    [
        ("trainer", {}, UNCHANGED),
        ("loop", {}, UNCHANGED | {"graphs_kept": 2}),
        ("trainer", {"batch_size": 2, "accumulation": 2}, {"shape": (2, 24), "micro_batches": 4}),
        ("loop", {"batch_size": 2}, {"shape": (2, 24), "evaluation_batch": 8}),
        ("trainer", {"max_length": 8}, {"shape": (4, 8)}),
        ("loop", {"max_length": 8}, {"shape": (4, 8)}),
        ("trainer", LOADING, LOADED),
        ("loop", LOADING, LOADED),
        ("trainer", {"optimizer": "adafactor"}, {"optimizer": "Adafactor"}),
        ("loop", {"optimizer": "adafactor"}, {"optimizer": "Adafactor"}),
        ("trainer", {"lora": 4}, {"ranks": {4}}),
        ("adapted", {"lora": 4}, {"ranks": {4}}),
        ("loop", {"lora": 4}, {"ranks": {4}, "trained": 2 * 4 * (4 * 32 + 3 * 48)}),
        ("loop", {"release": "history"}, {"graphs_kept": 0}),
        ("trainer", {"seed": 7}, {"seed": 7}),
    ],
)
def test_a_change_takes_effect(fresh_process, tmp_path, job, changes, expected):
    seen = fresh_process.apply(jobs.run, (job, changes, tmp_path))

    assert {key: seen[key] for key in expected} == expected
    assert seen["applied"] == changes.keys()


@pytest.mark.parametrize(
    ("job", "changes"),
    [("loop", {"accumulation": 2}), ("trainer", {"bach_size": 2}), ("loop", {"release": "other"})],
)
def test_a_change_out_of_reach_is_not_recorded_as_applied(fresh_process, tmp_path, job, changes):
    assert fresh_process.apply(jobs.run, (job, changes, tmp_path))["applied"] == set()


@pytest.mark.parametrize("job", ["loop", "trainer"])
@pytest.mark.parametrize(
    "fix",
    ["small_optimizer", "half_weights", "lora", "fused_attention", "smaller_batch", "shorter"],
)
def test_the_values_that_explain_suggests_reach_a_real_job(fresh_process, tmp_path, job, fix):
    facts = JobFacts({"batch_size": 4, "max_length": jobs.LENGTH}, has_trainer=job == "trainer")
    suggested = FIXES[fix].changes_for(facts)
    changes = parse_changes(f"{name}={value}" for name, value in suggested.items())

    assert fresh_process.apply(jobs.run, (job, changes, tmp_path))["applied"] == suggested.keys()


def test_rows_are_cut_before_they_are_padded():
    rows = [{"input_ids": [1, 2, 3], "labels": [1, 2, 3], "pair": [0, 1], "weight": 1.0}]

    assert TruncatingCollator(list, 2)(rows) == [rows[0] | {"input_ids": [1, 2], "labels": [1, 2]}]
