"""The batches of rows on which a metric is trained."""

from collections.abc import Iterator

import numpy as np

from metriclearn._linalg import squared_norms
from metriclearn._typing import Array
from metriclearn.kernel_machine._ridge import Targets

BATCH_SIZE = 448
# Rows are drawn by group once this share of them are not the first of their group.
LEAST_GROUPED_SHARE = 0.1
# A group brings this many rows, so that a batch shows what they share, or more if groups are few.
ROWS_PER_GROUP = 4


class Batches:
    """Draws from some ``rows`` of the targets."""

    def __init__(self, targets: Targets, rows: Array, generator: np.random.Generator) -> None:
        self._rows, self._generator = rows, generator
        units = targets.take(rows).units()
        self._sizes = np.bincount(units)
        self.n_units = len(self._sizes)
        self.is_grouped = self.n_units < (1 - LEAST_GROUPED_SHARE) * len(rows)
        if self.is_grouped:
            self._by_group = rows[np.lexsort((generator.random(len(rows)), units))]
            self._starts = np.cumsum(self._sizes) - self._sizes

    def sample(self, size: int) -> Array:
        if self.is_grouped:
            return self._sample_groups(size)
        if size >= len(self._rows):
            return self._rows
        return self._generator.choice(self._rows, size, replace=False)

    def _sample_groups(self, size: int) -> Array:
        groups = self._generator.choice(self.n_units, min(size, self.n_units), replace=False)
        counts = np.minimum(self._sizes[groups], max(ROWS_PER_GROUP, BATCH_SIZE // self.n_units))
        places = np.arange(counts.sum()) + self._generator.integers(self._sizes[groups]).repeat(
            counts
        )
        groups = groups.repeat(counts)
        return self._by_group[self._starts[groups] + places % self._sizes[groups]][:size]

    def around(self, X: Array, scales: Array) -> Iterator[Array]:
        """Alternate random rows with a neighbourhood under ``scales``, which may change.

        Random rows show the broad trend. Neighbours show what counts at the distances that
        the machine of all rows will work with.
        """
        while True:
            yield self.sample(BATCH_SIZE)
            if len(self._rows) > 2 * BATCH_SIZE:
                pool = self.sample(16 * BATCH_SIZE)
                offsets = X[pool]
                offsets -= offsets[self._generator.integers(len(pool))]
                offsets *= scales
                yield pool[np.argsort(squared_norms(offsets), kind="stable")[:BATCH_SIZE]]
