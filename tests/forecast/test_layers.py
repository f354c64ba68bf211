"""Playing a layer from another's tape leaves the same journal and time as executing it does."""

import pytest

from oomcast.common.capture.changes import Revisit
from oomcast.common.capture.job import AlikeLayers

MIDDLE = 9  # of 12 layers: all but the first, and both ends of the others


def compared(forecast, job="deep", request=(), **options):
    """Returns the forecast that may play layers, once it has been seen to equal the plain one."""
    ours = forecast(job, request, **options)
    plain = forecast(job, {"revisit": Revisit(every_layer=True)}, **options)
    assert plain.seen["played"] == 0 and len(plain.seen["events"]) > 2000
    assert ours.seen["events"] == plain.seen["events"]
    assert ours.seen["times"] == plain.seen["times"]
    assert ours.seen["left"] == plain.seen["left"]
    return ours


@pytest.mark.parametrize(
    ("reentrant", "lora", "mixed"),
    [
        (None, False, False),
        (None, True, True),
        (False, False, True),
        (False, True, False),
        (True, False, False),
        (True, True, True),
    ],
)
def test_the_middle_layers_are_played_after_the_first_pass(forecast, reentrant, lora, mixed):
    ours = compared(forecast, reentrant=reentrant, lora=lora, mixed=mixed)

    assert ours.launches == 1
    assert ours.seen["played"] >= 3 * (MIDDLE - 1) * (2 if reentrant else 1)


@pytest.mark.parametrize(
    "options",
    [
        {"family": "gemma2"},
        {"family": "qwen2", "reentrant": False},
        {"family": "bert", "mixed": True},
        {"family": "mixtral"},
        {"attn_implementation": "eager", "attention_dropout": 0.1},
    ],
    ids=str,
)
def test_each_kind_of_layer_is_played_from_its_own_kind(forecast, options):
    ours = compared(forecast, **options)

    assert ours.launches == 1 and ours.seen["played"]


@pytest.mark.parametrize("trained", [False, True])
def test_layers_that_wait_for_the_gpu_are_played_with_their_waits(forecast, trained):
    ours = compared(forecast, "vision_tower", trained=trained)

    assert ours.launches == 1 and ours.seen["played"] >= 2 * 5


@pytest.mark.parametrize(
    "change",
    [
        "a hook keeps outputs",
        "one layer is frozen",
        "one layer has dropout",
        "one layer has the job's code",
        "gradients have hooks",
        "it has a cache",
        "a reference comes first",
    ],
)
def test_a_change_that_shows_before_a_pass_needs_no_second_launch(forecast, change):
    ours = compared(forecast, change=change)

    assert ours.launches == 1 and ours.seen["played"]


@pytest.mark.parametrize(
    "options",
    [
        {"change": "one gradient is there already"},
        {"change": "one weight is in the loss"},
        {"change": "every weight is in the loss"},
        {"change": "a graph is used twice"},
        {"change": "two passes"},
        {"change": "a reference comes first", "mixed": True},
    ],
    ids=str,
)
def test_a_change_that_shows_too_late_has_the_job_launched_again(forecast, options):
    ours = compared(forecast, **options)

    assert ours.launches == 2 and ours.seen["played"] == 0


@pytest.fixture(scope="module")
def alike(forecast):
    """What the first forecast hands to its trials. One layer has another attention kernel."""
    return forecast("deep", odd=5).last(AlikeLayers).lists


def test_a_layer_that_differs_only_in_what_it_does_is_not_handed_on_as_alike(alike):
    assert alike == {"12 x LlamaDecoderLayer": [[1, 2, 3, 4, 6, 7, 8, 9, 10, 11]]}


@pytest.mark.parametrize(
    ("fix", "played"),
    [
        ({"reentrant": False}, 7 + 3 * 8),  # The first pass also executes the last layer but one.
        ({"reentrant": True, "lora": True, "mixed": True}, 2 * (7 + 3 * 8)),
        ({"lora": True}, 3 * 8),  # Without checkpoints, what the layers save has to be learned.
    ],
    ids=str,
)
def test_a_trial_plays_layers_from_its_first_pass_on(forecast, alike, fix, played):
    ours = compared(forecast, request={"alike_layers": alike}, odd=5, **fix)

    assert (ours.launches, ours.seen["played"]) == (1, played)


def test_a_trial_whose_layers_are_no_longer_alike_is_launched_again(forecast, alike):
    ours = compared(forecast, request={"alike_layers": alike}, odd=10, reentrant=False)

    assert ours.launches == 2 and ours.seen["played"] == 0
