"""Computes statistics from a count of rows by length, which stays small for any number of rows."""

from __future__ import annotations

import bisect
import itertools
import math
from collections import Counter

from oomcast.frontend.scan.result import Bin, Padding, Summary


def quantile(counts: Counter[int], share: float) -> int:
    lengths = sorted(counts)
    reached = list(itertools.accumulate(counts[length] for length in lengths))
    return lengths[bisect.bisect_left(reached, math.ceil(share * reached[-1]))]


def summary(counts: Counter[int]) -> Summary:
    total = sum(length * rows for length, rows in counts.items())
    median, p90, p99 = (quantile(counts, share) for share in (0.5, 0.9, 0.99))
    return Summary(min(counts), median, p90, p99, max(counts), total / counts.total(), total)


def outlier_fence(counts: Counter[int]) -> int:
    """Return the length above which a row is an outlier.

    It is Tukey's far-out fence, but at least twice the median, for data that is nearly even.
    """
    low, median, high = (quantile(counts, share) for share in (0.25, 0.5, 0.75))
    return max(high + 3 * (high - low), 2 * median)


def histogram(counts: Counter[int]) -> list[Bin]:
    """Count the rows in bins that end on powers of two, as cut-offs usually do."""
    bins: Counter[int] = Counter()
    for length, rows in counts.items():
        bins[max(length - 1, 1).bit_length()] += rows
    return [
        Bin(2 ** (power - 1) + 1 if power > 1 else 0, 2**power, bins[power])
        for power in range(min(bins), max(bins) + 1)
    ]


def padding(counts: Counter[int], batch: int, cutoff: int | None) -> Padding:
    """Compute the expected padding of shuffled batches that are padded to their longest row."""
    capped: Counter[int] = Counter()
    for length, rows in counts.items():
        capped[min(length, cutoff or length)] += rows
    total = capped.total()
    longest, reached, chance_before = 0.0, 0, 0.0
    for length in sorted(capped):
        reached += capped[length]
        chance = _all_among(reached, total, min(batch, total))
        longest += length * (chance - chance_before)
        chance_before = chance
    mean = sum(length * rows for length, rows in capped.items()) / total
    return Padding(batch, round(longest), round(max(0.0, 1 - mean / longest), 6) if longest else 0)


def _all_among(some: int, total: int, drawn: int) -> float:
    """Return the chance that `drawn` random rows of `total` are all among `some` given ones."""
    if some < drawn:
        return 0.0
    ways = math.lgamma(some + 1) - math.lgamma(some - drawn + 1)
    return math.exp(ways - (math.lgamma(total + 1) - math.lgamma(total - drawn + 1)))
