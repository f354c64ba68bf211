"""The monitor tells a leak from longer batches and from the allocator's cache."""

import random

import pytest

from oomcast.agent.monitor.growth import GrowthTrend
from oomcast.common.capture.memory import Batch, Step

MIB, LIMIT = 2**20, 24_000 * 2**20


def trend(kept=lambda step: 0, length=lambda step: 500, cache=lambda step: 0, steps=20):
    """A job that holds 8,000 MiB, and 8 MiB more for each token while a step runs."""
    found, reserved = GrowthTrend(), 0
    for step in range(1, steps + 1):
        allocated = (8000 + kept(step)) * MIB + 100 * length(step)
        peak = allocated + 8 * MIB * length(step)
        reserved = max(reserved, peak + cache(step) * MIB)
        batch = Batch({"input_ids": [4, length(step)]}, length=length(step))
        found.add(Step(int(step), int(peak), int(reserved), int(allocated), int(reserved), batch))
    return found


def test_a_leak_has_its_rate_and_its_fatal_step():
    leaking = trend(kept=lambda step: 100 * step)

    assert leaking.leak(LIMIT, 1000) == 100 * MIB
    assert leaking.fatal_step(100 * MIB, LIMIT) == 120
    assert leaking.harmless() is None


@pytest.mark.parametrize(
    "job",
    [
        {"kept": lambda step: 3000 * (step > 16)},  # made once, such as a second model
        {"kept": lambda step: step / 2000},  # a list of losses
        {"length": lambda step: 100 + 40 * step},  # sorted by length
        {"kept": lambda step: 100 * (step % 5)},  # cleared at each logging step
    ],
)
def test_what_is_not_a_leak(job):
    assert not trend(**job).leak(LIMIT, 1000)


def test_longer_batches_are_told_from_cache():
    lengths = random.Random(0)
    uneven = {step: 1500 if step == 13 else lengths.randint(400, 500) for step in range(21)}

    kind, _, longest = trend(length=uneven.get).harmless()

    assert (kind, longest.step) == ("long-batch", 13)
    assert trend(cache=lambda step: 200 * step).harmless()[0] == "cache"
    assert trend().harmless() is None
