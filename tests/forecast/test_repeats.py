"""Playing a span on a flat copy of the cache changes nothing that a replay measures."""

import pytest
from forecast.random_spans import replay


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    "settings", ["", "expandable_segments:True", "max_split_size_mb:24,roundup_power2_divisions:4"]
)
def test_each_span_comes_out_as_in_a_plain_replay_even_near_the_limit(seed, settings):
    unlimited, _ = replay(seed, settings, 2**50, False)
    needed = max(peak for _, peak, *_ in unlimited)

    for capacity in (2**50, needed - 2**23, needed - 2**25, needed // 2):
        ours, repeats = replay(seed, settings, capacity, True)
        assert ours == replay(seed, settings, capacity, False)[0]
        assert repeats.played > repeats.hits > 100


def test_the_allocator_itself_serves_a_job_with_garbage_collection():
    settings = "garbage_collection_threshold:0.6"
    ours, repeats = replay(0, settings, 2**50, True)

    assert ours == replay(0, settings, 2**50, False)[0]
    assert repeats.played == 0
