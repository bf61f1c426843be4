"""Weighted k-nearest-neighbour prediction."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from metriclearn._threads import Workers
from metriclearn._typing import Array
from metriclearn.distances import search_neighbors
from metriclearn.kernel_machine import KernelMachine, Targets, row_weights

CANDIDATES = (1, 2, 3, 5, 7, 10, 15, 20, 30, 50)
# An interval's width follows the errors of this many rows nearby.
N_ERROR_NEIGHBORS = 30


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

    def shares(self, squares: Array, indices: Array) -> Array:
        """Return the weights in the vote of the first ``n_neighbors`` of the rows found."""
        distances, indices = np.sqrt(squares[:, : self.n_neighbors]), indices[:, : self.n_neighbors]
        # The offset keeps one identical row from taking the whole vote.
        shares = self.weights[indices] / (distances + 0.1 * distances[:, -1:] + 1e-12)
        return shares / shares.sum(axis=1, keepdims=True)

    def tally(self, squares: Array, indices: Array) -> Array:
        scores = np.zeros((len(indices), self.values.shape[1]))
        for share, neighbor in zip(self.shares(squares, indices).T, indices.T, strict=False):
            scores += share[:, None] * self.values[neighbor]
        return scores

    def predict(self, points: Array, queries: Array, workers: Workers) -> Array:
        return self.tally(*nearest_rows(points, queries, self.n_neighbors, workers))


def nearest_supports(
    predictor: KernelMachine | NeighborVote,
    points: Array,
    queries: Array,
    k: int,
    workers: Workers,
    units: tuple[Array, Array] | None = None,
) -> tuple[Array, Array]:
    """Search only the rows that predict each query, which are a few thousand in a large machine.

    ``units`` has those of the points and of the queries, if a query's own is to be skipped.
    """
    regions = [(np.arange(len(queries)), np.arange(len(points)))]
    if isinstance(predictor, KernelMachine):
        regions = predictor.regions(queries)
    squares, indices = np.empty((len(queries), k)), np.empty((len(queries), k), np.intp)
    for asked, rows in regions:
        skipped, n_found = np.zeros((len(asked), 2), np.intp), min(k, len(rows))
        if units is not None:
            rows = rows[np.argsort(units[0][rows], kind="stable")]
            skipped = np.searchsorted(units[0][rows], units[1][asked, None] + [0, 1])
            n_found = max(1, min(k, len(rows) - np.ptp(skipped, axis=1).max()))
        found = search_neighbors(
            points[rows], queries[asked].astype(points.dtype), n_found, skipped, workers
        )
        # With too few rows, the last one found is repeated.
        ranks = np.minimum(np.arange(k), n_found - 1)
        squares[asked], indices[asked] = found[0][:, ranks], rows[found[1][:, ranks]]
    return squares, indices


def neighbor_weights(
    predictor: KernelMachine | NeighborVote,
    points: Array,
    targets: Targets,
    queries: Array,
    neighbors: Array,
    workers: Workers,
) -> Array:
    """Return the weight that each of its ``neighbors`` has in a query's prediction.

    For a large kernel machine, they are the weights in the exact machine of the query's region.
    """
    if isinstance(predictor, NeighborVote):
        found = nearest_rows(points, queries, predictor.n_neighbors, workers)
        is_voter = found[1][:, None] == neighbors[:, :, None]
        return (is_voter * predictor.shares(*found)[:, None]).sum(axis=2)
    weights = np.empty(neighbors.shape)

    def weigh(region: tuple[Array, Array]) -> None:
        asked, supports = region
        rows = np.union1d(supports, neighbors[asked])
        known, places = targets.take(rows), np.searchsorted(rows, neighbors[asked])
        weights[asked] = row_weights(points[rows], known, predictor.kernel, queries[asked], places)

    workers.map(weigh, predictor.regions(queries))
    return weights
