"""Exact fits of a tensor's size as a polynomial in a batch's dimensions."""

from hypothesis import given, settings
from hypothesis import strategies as st

from oomcast.agent.forecast.model.fitting import Fitter

coefficients = st.integers(0, 10**6)
lengths = st.lists(st.integers(2, 10**5), min_size=5, max_size=5, unique=True)


@settings(derandomize=True, deadline=None, database=None)
@given(coefficients, coefficients, coefficients, lengths)
def test_a_quadratic_is_recovered_exactly(square, linear, constant, lengths):
    def size(length):
        return square * length**2 + linear * length + constant

    *learned, unseen = lengths
    fit = Fitter([(4, length) for length in learned]).fit(tuple(map(size, learned)))

    assert fit.at((4, unseen, 1)) == size(unseen)


def test_sizes_that_follow_no_polynomial_get_no_fit():
    samples = [(100,), (257,), (700,), (1030,)]
    rounded = tuple(-(-length // 128) * 128 for (length,) in samples)

    assert Fitter(samples).fit(rounded) is None


def test_dimensions_that_moved_together_say_nothing_of_a_batch_where_they_part():
    fitter = Fitter([(10, 20), (30, 60), (50, 100)])

    assert fitter.spans((40, 80))
    assert not fitter.spans((40, 81))
