"""This module fits a tensor's size as a polynomial, of degree two or less, in a batch's dimensions.

Most sizes are linear in the sequence length, and attention scores are quadratic. The fit is exact,
in whole numbers: a polynomial that misses any sample by one byte is no fit.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

Vector = tuple[int, ...]
# A product of two of a batch's values, by their indices. A 1 is appended to the values, so that
# linear and constant terms are such products too.
Monomial = tuple[int, int]
MAX_TERMS = 3
MAX_COMBINATIONS = 3000  # of monomials that are tried, for each number of terms


class Polynomial(NamedTuple):
    """A sum of integer terms, over a common denominator."""

    terms: tuple[tuple[int, int, int], ...]  # each a coefficient and a monomial
    denominator: int

    def at(self, values: Vector) -> int:
        """Evaluate at `values`, which must end in a 1. The result is rounded up, and at least 0."""
        total = 0
        for coefficient, left, right in self.terms:
            total += coefficient * values[left] * values[right]
        return max(-(-total // self.denominator), 0)


class Fitter:
    """Fits polynomials over one set of sample batches, each given as a vector of its dimensions.

    It finds the fewest terms that give the right size at every sample. It uses fewer terms than
    there are samples, so that the spare sample checks the fit.
    """

    def __init__(self, samples: Sequence[Vector]) -> None:
        self._samples = [(*values, 1) for values in samples]
        self._columns = list(zip(*self._samples, strict=True))
        self._monomials = self._distinct_monomials()
        self._relations = self._find_relations()
        self._fits: dict[Vector, Polynomial | None] = {}

    def spans(self, values: Vector) -> bool:
        """Whether the fits can be trusted at `values`.

        They can if the dimensions that moved together in all the samples do so here too. Otherwise
        a fit may have credited a size to the wrong one of them.
        """
        extended = (*values, 1)
        return all(r.at(extended) == extended[index] for index, r in self._relations)

    def fit(self, sizes: Vector) -> Polynomial | None:
        """Return the polynomial that gives `sizes`, one for each sample, or None if none does."""
        scale = math.gcd(*sizes) or 1
        reduced = tuple(size // scale for size in sizes)
        if reduced not in self._fits:
            self._fits[reduced] = self._search(reduced)
        if (found := self._fits[reduced]) is None:
            return None
        return found._replace(terms=tuple((c * scale, a, b) for c, a, b in found.terms))

    def _search(self, sizes: Vector) -> Polynomial | None:
        for count in range(1, min(MAX_TERMS, max(len(sizes) - 1, 1)) + 1):
            combinations = itertools.combinations(self._monomials, count)
            for monomials in itertools.islice(combinations, MAX_COMBINATIONS):
                if found := self._solve(monomials, sizes):
                    return found
        return None

    def _distinct_monomials(self) -> dict[Monomial, Vector]:
        """Return the monomials worth trying, each with its values at the samples.

        Of those that are proportional over the samples, only the one of lowest degree is kept.
        """
        one = len(self._columns) - 1
        varying = {
            column: index for index, column in enumerate(self._columns) if len(set(column)) > 1
        }
        pairs = itertools.combinations_with_replacement([one, *varying.values()], 2)
        distinct: dict[Vector, tuple[Monomial, Vector]] = {}
        for left, right in pairs:
            vector = tuple(sample[left] * sample[right] for sample in self._samples)
            if scale := math.gcd(*vector):
                distinct.setdefault(tuple(v // scale for v in vector), ((left, right), vector))
        return dict(distinct.values())

    def _find_relations(self) -> list[tuple[int, Polynomial]]:
        """Find each dimension that is a linear function of earlier ones, over the samples."""
        one = len(self._columns) - 1
        basis, relations = [(one, one)], []
        for index, column in enumerate(self._columns[:-1]):
            if relation := self._solve(basis, column):
                relations.append((index, relation))
            else:
                basis.append((index, one))
        return relations

    def _solve(self, monomials: Sequence[Monomial], sizes: Vector) -> Polynomial | None:
        """Find the coefficients of `monomials` that give `sizes`, if there is exactly one solution.

        This is Gauss-Jordan elimination in whole numbers.
        """
        rows = [
            [*(sample[left] * sample[right] for left, right in monomials), size]
            for sample, size in zip(self._samples, sizes, strict=True)
        ]
        for column in range(len(monomials)):
            found = next((i for i in range(column, len(rows)) if rows[i][column]), None)
            if found is None:
                return None
            pivot = rows.pop(found)
            rows = [
                [a * pivot[column] - b * row[column] for a, b in zip(row, pivot, strict=True)]
                for row in rows
            ]
            rows.insert(column, pivot)
        if any(row[-1] for row in rows[len(monomials) :]):
            return None
        solution = [Fraction(rows[i][-1], rows[i][i]) for i in range(len(monomials))]
        denominator = math.lcm(*(value.denominator for value in solution))
        terms = zip(solution, monomials, strict=True)
        return Polynomial(tuple((int(c * denominator), *m) for c, m in terms), denominator)
