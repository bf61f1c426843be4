"""This module stores index pairs in the compressed layout that the kernels read."""

from typing import NamedTuple

import numpy as np

from metriclearn._kernels.pairs import add_forces, measure_pairs
from metriclearn._typing import Array


def starts_of(counts: Array) -> Array:
    starts = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=starts[1:])
    return starts


class PairList(NamedTuple):
    """This list pairs row ``first + r`` with each of ``partners[starts[r]:starts[r + 1]]``."""

    first: int
    starts: Array
    partners: Array

    @classmethod
    def from_sorted(cls, pairs: Array, n_rows: int) -> "PairList":
        """Take an (m, 2) array that is sorted by its first column."""
        counts = np.bincount(pairs[:, 0], minlength=n_rows)
        return cls(0, starts_of(counts), pairs[:, 1].astype(np.int32))

    @property
    def rows(self) -> slice:
        return slice(self.first, self.first + len(self.starts) - 1)

    def span(self, rows: slice) -> slice:
        """Return the slice of ``partners`` that belongs to these rows."""
        return slice(self.starts[rows.start - self.first], self.starts[rows.stop - self.first])

    def part(self, rows: slice) -> "PairList":
        starts = self.starts[rows.start - self.first : rows.stop - self.first + 1]
        return PairList(rows.start, starts - starts[0], self.partners[self.span(rows)])

    def only(self, is_kept: Array) -> "PairList":
        """Leave every row without partners, except those of a mask."""
        counts = np.diff(self.starts)
        partners = self.partners[np.repeat(is_kept, counts)]
        return PairList(self.first, starts_of(counts * is_kept), partners)

    def to_array(self) -> Array:
        owners = np.repeat(np.arange(self.rows.start, self.rows.stop), np.diff(self.starts))
        return np.column_stack([owners, self.partners])

    def squared_distances(self, projected: Array) -> Array:
        """Measure every pair among the padded rows that ``Points.project`` returns."""
        out = np.empty(len(self.partners))
        measure_pairs(projected, *self, out)
        return out

    def add_forces(self, projected: Array, weights: Array, forces: Array) -> None:
        """Add half the gradient of the weighted :meth:`squared_distances` to ``forces``."""
        add_forces(projected, *self, weights, forces)
