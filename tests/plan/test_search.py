"""Fixes, `--set` and `--max`, on a toy whose memory is simple arithmetic."""

import dataclasses

import pytest
from plan.toy import GIB, Toy

from oomcast.common.capture.guard import GuardEvent
from oomcast.common.capture.job import Crash
from oomcast.common.capture.memory import Coverage
from oomcast.common.messages.text import text
from oomcast.frontend.plan.answer import Listener, Question, plan

LONG = (512, 512, 1200, 512)
PLAIN = {"framework": "plain", "counts_items": False}


def changes(seen):
    return [fix["changes"] for fix in seen.answer["fixes"]]


def test_every_fix_fits_when_it_is_asked_for_afresh(ask):
    seen = ask(Toy(lengths=LONG))

    assert (seen.code, len(changes(seen))) == (1, 3)
    for fix in changes(seen):
        options = ["--guard" if key == "guard" else f"--set={key}={fix[key]}" for key in fix]
        assert ask(Toy(lengths=LONG), *options).code == 0


def test_a_smaller_micro_batch_keeps_the_total_and_comes_in_the_jobs_own_flags(ask):
    seen = ask(Toy(lengths=LONG, setup={"accumulation": 3}))

    (fix,) = [fix for fix in seen.answer["fixes"] if "batch_size" in fix["changes"]]
    assert fix["same_training"]
    assert fix["paste"] == ["--per_device_train_batch_size 2 --gradient_accumulation_steps 6"]


def hurried(covered, read):
    """A toy that fails at step 9 of 20. Its first forecast, and each later one, get this far."""
    toy = Toy(lengths=(512,) * 8 + (1200,) + (512,) * 11)

    def launch(*args, **kwargs):
        which = bool(toy.launches)
        coverage = Coverage(covered[which], 20, 3, finished=True, cut_short=True)
        toy.records = [dataclasses.replace(coverage, read_step=read[which])]
        return toy(*args, **kwargs)

    return toy, launch


@pytest.mark.parametrize(
    ("covered", "read", "asked", "is_proved"),
    [
        ((10, 9), (15, 15), (9, 0), True),
        ((10, 8), (15, 15), (9, 0), False),
        ((5, 4), (15, 9), (0, 9), True),
        ((5, 4), (15, 8), (0, 9), False),
    ],
)
def test_a_fix_must_get_as_far_as_the_failure(ask, covered, read, asked, is_proved):
    toy, launch = hurried(covered, read)
    seen = ask(launch)

    request = toy.launches[-1][1]
    assert (request.cover_step, request.read_step) == asked
    assert bool(changes(seen)) == is_proved
    assert ("time ran out before the step" in seen.screen) != is_proved


def test_a_fix_that_needs_nothing_installed_comes_first(ask):
    seen = ask(Toy(lengths=(512, 512, 900)))

    assert [next(iter(fix)) for fix in changes(seen)] == ["batch_size", "guard", "fused_loss"]


def test_accumulation_is_not_the_same_when_the_loss_counts_no_items(ask):
    seen = ask(
        Toy(lengths=LONG, setup={"counts_items": False, "checkpointing": True}),
        "--memory-limit",
        "18GiB",
    )

    fixes = seen.answer["fixes"]
    (fix,) = [fix for fix in fixes if "batch_size" in fix["changes"]]
    assert not fix["same_training"]
    assert "contrastive" in fix["caveats"][0]
    same = [fix["same_training"] for fix in fixes]
    assert same == sorted(same, reverse=True)
    assert same[0]


@pytest.mark.parametrize("how", ["ignores", "undoes"])
def test_a_change_that_did_not_take_effect_is_no_fix(ask, how):
    """The batch alone makes it fit, but the fix would be shown with its accumulation."""
    seen = ask(Toy(lengths=LONG, **{how: ("accumulation",)}))

    assert changes(seen)
    assert not any("accumulation" in fix for fix in changes(seen))


def test_the_guard_is_offered_as_a_command(ask):
    seen = ask(Toy(lengths=LONG, setup=PLAIN))

    assert changes(seen)[0] == {"guard": True}
    assert seen.screen.endswith("oomcast run -- python train.py --output_dir out")


@pytest.mark.parametrize("kind", ["skipped", "stopped"])
def test_a_guard_that_gave_up_on_a_batch_is_no_fix(ask, kind):
    event = GuardEvent(kind, text("plan.sentence", words="Gave up"), step=3)
    seen = ask(Toy(lengths=LONG, setup=PLAIN, records=[event]))

    assert changes(seen)
    assert not any("guard" in fix for fix in changes(seen))


def test_a_bug_that_the_script_has_anyway_does_not_hide_the_fixes(ask):
    bug = Crash("AttributeError", "no such thing", site="train.py:90")
    seen = ask(Toy(lengths=LONG, records=[bug], exit_code=1))

    assert len(changes(seen)) == 3
    for fix in seen.answer["fixes"]:
        assert any("raise AttributeError at train.py:90" in caveat for caveat in fix["caveats"])


@pytest.mark.parametrize(
    "other", [{"site": "train.py:12"}, {"message": "another"}, {"type": "KeyError"}, {"ours": True}]
)
def test_a_change_that_brings_another_exception_is_no_fix(ask, other):
    bug = Crash("AttributeError", "no such thing", site="train.py:90")

    class Worse(Toy):
        def __call__(self, *args, **kwargs):
            self.records = [dataclasses.replace(bug, **other) if self.launches else bug]
            return super().__call__(*args, **kwargs)

    assert changes(ask(Worse(lengths=LONG, exit_code=1))) == []


def test_remedies_are_combined_when_none_is_enough(ask):
    seen = ask(Toy(weights=30 * GIB, lengths=(4096,) * 3))

    assert "quantization" in changes(seen)[0]
    assert len(changes(seen)[0]) > 1


def test_when_nothing_helps_it_says_so_and_why_more_gpus_will_not(ask):
    seen = ask(Toy(weights=200 * GIB, setup={"world_size": 4, "parallelism": "ddp"}))

    assert changes(seen) == []
    assert "No fix was found" in seen.screen
    assert "More GPUs without sharding" in seen.screen


def test_the_verdict_is_heard_before_any_fix_is_tried(monkeypatch):
    toy, heard = Toy(lengths=LONG), []
    monkeypatch.setattr("oomcast.frontend.plan.job.launch", toy)

    class Ear(Listener):
        def verdict(self, result):
            heard.append(len(toy.launches))

    plan(Question(["python", "train.py"], gpu="4090"), Ear())

    assert heard == [1]
    assert len(toy.launches) > 1


def test_set_takes_any_frameworks_name_for_a_setting(ask):
    toy = Toy(lengths=LONG)
    seen = ask(toy, "--set", "per_device_train_batch_size=1", "--set", "cutoff_len=1024")

    assert seen.code == 0
    assert toy.launches[0][1].overrides == {"batch_size": 1, "max_length": 1024}


@pytest.mark.parametrize("how", ["ignores", "undoes"])
@pytest.mark.parametrize("key", ["batch_size", "max_length"])
def test_set_without_effect_gives_no_verdict(ask, how, key):
    seen = ask(Toy(**{how: (key,)}), "--set", f"{key}=2")

    assert seen.code == 3
    assert "did not take effect" in seen.screen


def test_the_largest_batch_and_smallest_gpu(ask):
    batch, gpu_spec = ask(Toy(), "--max", "batch,card").answer["most"]

    assert (batch["value"], batch["fails_at"]) == (5, 6)  # 14 GiB, and 1.5 GiB a row, in 22.98
    assert gpu_spec["value"] == "A10"


def test_the_longest_length(ask):
    (length,) = ask(Toy(lengths=LONG), "--no-fixes", "--max", "length").answer["most"]

    assert (length["value"], length["fails_at"]) == (704, 768)  # 12 MiB a token, in 8.98 GiB
