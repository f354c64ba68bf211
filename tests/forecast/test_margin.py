"""A job is tight if it has less room than the error in reserved memory may take."""

import bisect

import pytest

from oomcast.frontend.plan.verdict import judge

MIB = 2**20


@pytest.mark.parametrize(
    ("settings", "reasons"),
    [("", ["plan.order_of_allocations"]), ("expandable_segments:True", [])],
)
def test_the_margin_allows_for_the_error_in_reserved_memory(forecast, settings, reasons):
    options = {"lengths": [2048] * 8, "steps": 2, "changes": {"deeper": 1}}

    def under(mib):
        request, env = {"memory_limit": int(mib * MIB)}, {"PYTORCH_CUDA_ALLOC_CONF": settings}
        return judge(forecast("changing_loop", request, env, **options))

    limits = range(600, 2000, 40)
    least = limits[bisect.bisect(limits, False, key=lambda mib: under(mib).fits)]

    assert [reason.id for reason in under(1.08 * least).reasons] == reasons
    assert under(1.25 * least).verdict == "fits"
