"""Weighted k-nearest-neighbour prediction."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from metriclearn._threads import Workers
from metriclearn._typing import Array
from metriclearn.distances import search_neighbors
from metriclearn.kernel_machine import Targets

CANDIDATES = (1, 2, 3, 5, 7, 10, 15, 20, 30, 50)


def nearest_other_rows(
    points: Array, units: Array, rows: Array, k: int, workers: Workers
) -> tuple[Array, Array]:
    """Return the squared distances and the indices of some rows' nearest in other units."""
    order, sizes = np.argsort(units, kind="stable"), np.bincount(units)
    ends, k = np.cumsum(sizes)[units[rows]], min(k, len(points) - sizes.max())
    skipped = np.column_stack([ends - sizes[units[rows]], ends])
    squares, indices = search_neighbors(points[order], points[rows], k, skipped, workers)
    return squares, order[indices]


def nearest_rows(points: Array, queries: Array, k: int, workers: Workers) -> tuple[Array, Array]:
    skipped = np.zeros((len(queries), 2), np.intp)
    return search_neighbors(points, queries.astype(points.dtype), k, skipped, workers)


@dataclass(frozen=True)
class NeighborVote:
    """The mean target of the nearest rows, weighted by their own weights over their distances."""

    n_neighbors: int
    values: Array
    weights: Array

    @classmethod
    def choose(
        cls, targets: Targets, rows: Array, found: tuple[Array, Array]
    ) -> tuple[Self, Array]:
        """Return the vote that predicts some rows best from their neighbours, and its scores."""

        def error(vote: Self) -> float:
            squares = (vote.tally(*found) - targets.values[rows]) ** 2
            return targets.weights[rows] @ squares.sum(axis=1)

        counts = [k for k in CANDIDATES if k <= found[1].shape[1]]
        best = min((cls(k, targets.values, targets.weights) for k in counts), key=error)
        return best, best.tally(*found)

    def tally(self, squares: Array, indices: Array) -> Array:
        distances, indices = np.sqrt(squares[:, : self.n_neighbors]), indices[:, : self.n_neighbors]
        # The offset keeps one identical row from taking the whole vote.
        shares = self.weights[indices] / (distances + 0.1 * distances[:, -1:] + 1e-12)
        shares /= shares.sum(axis=1, keepdims=True)
        scores = np.zeros((len(indices), self.values.shape[1]))
        for share, neighbor in zip(shares.T, indices.T, strict=True):
            scores += share[:, None] * self.values[neighbor]
        return scores

    def predict(self, points: Array, queries: Array, workers: Workers) -> Array:
        return self.tally(*nearest_rows(points, queries, self.n_neighbors, workers))
