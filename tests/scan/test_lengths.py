"""The statistics of `scan`: expected padding, and outliers."""

import itertools
import statistics
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from oomcast.frontend.scan import lengths, tally


@settings(max_examples=80, derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 99), min_size=4, max_size=9), st.integers(2, 4), st.integers(1, 120))
def test_padding_is_the_mean_over_every_possible_batch(rows, batch, cutoff):
    cut = [min(row, cutoff) for row in rows]
    longest = statistics.mean(map(max, itertools.combinations(cut, batch)))
    found = lengths.padding(Counter(rows), batch, cutoff)
    assert found.waste == pytest.approx(1 - statistics.mean(cut) / longest, abs=1e-6)


def test_outliers_keep_their_lines_across_batches(scan, monkeypatch):
    monkeypatch.setattr(tally, "_BATCH_ROWS", 7)
    sizes = [10 + index % 5 for index in range(100)]
    sizes[23], sizes[80] = 300, 900
    result = scan("".join(f'{{"text": "{" the" * size}"}}\n\n' for size in sizes))
    found = [(row.index, row.line, row.length) for row in result.outliers.rows]
    assert found == [(80, 161, 900), (23, 47, 300)]
    assert (result.lengths.median, result.lengths.total) == (12, sum(sizes))
    assert [bin.rows for bin in result.histogram] == [98, 0, 0, 0, 0, 1, 1]
