"""The clock, against times that are worked out by hand, and the table of rates."""

import random

import pytest

from oomcast.agent.forecast.model.signature import Field, Signature
from oomcast.agent.forecast.model.time_store import TimeStore
from oomcast.agent.virtual_gpu.timing.clock import LAUNCH, NO_TIME, Clock, SpanTime
from oomcast.common.catalog import speeds
from oomcast.common.catalog.gpus import GPUS, find_gpu
from oomcast.common.terms import TIME_PARTS

MAIN, SIDE = (0, 0), (0, 1)


def parts(time):
    return {part: taken for part, taken in zip(TIME_PARTS, time.parts, strict=True) if taken}


def run(clock, *durations, queue=MAIN):
    for duration in durations:
        clock.launch()
        clock.compute(queue, "matmul", duration)


def test_long_kernels_hide_the_host_and_short_ones_wait_for_it():
    clock = Clock()

    run(clock, *[5 * LAUNCH] * 10)
    assert parts(clock.drain()) == {"matmul": 50 * LAUNCH, "launching": LAUNCH}
    run(clock, *[100] * 10)
    assert sum(clock.drain().parts) == 10 * LAUNCH + 100
    assert clock.drain() == NO_TIME


def test_a_host_that_has_waited_is_no_longer_ahead():
    clock = Clock()

    for _ in range(10):
        run(clock, 5 * LAUNCH)
        clock.synchronize()

    assert parts(clock.drain()) == {"matmul": 50 * LAUNCH, "launching": 10 * LAUNCH}


@pytest.mark.parametrize(("transfer", "exposed"), [(300, 0), (1500, 500)])
def test_a_transfer_counts_only_where_no_kernel_overlaps_it(transfer, exposed):
    clock = Clock()

    end = clock.transfer([SIDE], "communication", transfer)
    clock.compute(MAIN, "matmul", 1000)
    clock.hold(MAIN, end)
    clock.compute(MAIN, "matmul", 1000)

    assert parts(clock.drain()) == {"matmul": 2000} | ({"communication": 500} if exposed else {})


def test_a_collective_that_waits_for_a_copy_is_not_blamed_for_that():
    clock = Clock()

    clock.launch()
    copied = clock.transfer([SIDE], "offload", 900)
    clock.transfer([(0, 2)], "communication", 100, after=copied)

    assert parts(clock.drain()) == {"launching": LAUNCH, "offload": 900, "communication": 100}


@pytest.mark.parametrize("seed", range(20))
def test_the_parts_always_add_up_to_the_time_that_has_passed(seed):
    draw, clock = random.Random(seed), Clock()
    actions = [
        lambda: run(clock, draw.randrange(3 * LAUNCH), queue=draw.choice([MAIN, SIDE, (1, 0)])),
        lambda: clock.transfer([SIDE], draw.choice(["offload", "communication"]), 4 * LAUNCH),
        lambda: clock.hold(MAIN, clock.end_of(SIDE)),
        lambda: clock.synchronize(draw.choice([None, clock.end_of(MAIN)])),
        lambda: clock.work_on_host(LAUNCH),
        lambda: clock.add("generation", 77),
    ]
    for _ in range(5):
        began = clock.now
        for action in draw.choices(actions, k=draw.randrange(40)):
            action()
        passed, taken = clock.now - began, clock.drain()

        assert sum(taken.parts) == passed and min(taken.parts) >= 0


def point(length):
    return Signature((Field("input_ids", "int64", (2, length)),), 2, length).point()


def time_at(length, host=10**6):
    busy = {"matmul": 1000 * length, "attention": length**2}
    busy["launching"] = max(host - sum(busy.values()), 0)
    return SpanTime(tuple(busy.get(part, 0) for part in TIME_PARTS), host)


@pytest.mark.parametrize("length", [20, 300, 700, 2500, 9000])
def test_a_time_is_predicted_on_either_side_of_where_the_host_stops_mattering(length):
    store = TimeStore()
    for sample in (50, 4000):
        store.add_sample("role", point(sample), time_at(sample))

    assert store.predict("role", point(length)).parts == pytest.approx(time_at(length).parts, abs=2)


def test_every_rate_belongs_to_a_gpu_of_the_catalog():
    assert {*speeds._MEASURED, *speeds._RELATIVES} <= {gpu.name for gpu in GPUS}


def test_a_gpu_has_its_own_rates_or_a_relatives_or_none():
    own, larger, smaller = (speeds.speed_of(find_gpu(n)) for n in ("4090", "4090-48GB", "4080"))

    assert own == larger and own.measured
    assert smaller.bf16 == pytest.approx(own.bf16 * 76 / 128) and not smaller.measured
    assert speeds.speed_of(find_gpu("L4")) is None


@pytest.mark.parametrize("seed", range(6))
def test_playing_a_log_takes_as_long_as_what_was_logged(seed):
    draw, plain, playing = random.Random(seed), Clock(), Clock()
    for clock in (plain, playing):
        run(clock, seed * LAUNCH)
        if seed % 2:
            clock.transfer([SIDE], "offload", 30 * LAUNCH)
    plain.log = []
    for _ in range(100):
        run(plain, draw.randrange(3 * LAUNCH), queue=draw.choice([MAIN, SIDE]))
        if draw.random() < 0.2:
            plain.wait_for(draw.choice([MAIN, SIDE]))

    playing.play(plain.log)

    assert playing.host == plain.host and playing.drain() == plain.drain()
