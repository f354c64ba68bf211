"""Gives the forecast of a job with expandable segments, where its launch without them has one."""

from __future__ import annotations

import dataclasses

from oomcast.common.capture.file import Capture
from oomcast.common.capture.job import Setup
from oomcast.common.capture.memory import Failure, Usage, WithExpandableSegments
from oomcast.common.catalog.settings import EXPANDABLE_SEGMENTS
from oomcast.frontend.plan.verdict import Result, judge


def with_expandable_segments(result: Result) -> Result | None:
    """Return the verdict with that setting, or None if the job must be launched to find it.

    Its `Step` records are still those without the setting, so it serves only to judge a fix.
    """
    replayed = result.capture.last(WithExpandableSegments)
    if replayed is None or result.jobs:
        return None
    capture = Capture()
    for process, record in result.capture.in_order:
        if record is replayed:
            capture.add(*replayed.usages, process=process)
        elif isinstance(record, Setup):
            capture.add(dataclasses.replace(record, allocator=EXPANDABLE_SEGMENTS), process=process)
        elif not isinstance(record, Failure | Usage):
            capture.add(record, process=process)
    return judge(capture)
