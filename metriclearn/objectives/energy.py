"""The energy rule of Weinberger and Saul: LMNN's own loss, used as a classifier."""

import numpy as np

from metriclearn._kernels.energy import class_targets
from metriclearn._linalg import BLOCK_ENTRIES, squared_norms
from metriclearn._threads import Workers, row_blocks
from metriclearn._typing import Array
from metriclearn.constraints import ClassRanges, find_targets
from metriclearn.distances import squared_differences, starts_of


def target_reaches(
    points: Array, classes: ClassRanges, n_neighbors: int, margin: float, workers: Workers
) -> Array:
    """Return, at (j, i), the margin plus row i's squared distance to its target j, or else 0."""
    targets = find_targets(points, classes, n_neighbors, workers)
    pairs = targets.to_array()
    distances = np.concatenate([rows.sum(axis=1) for _, rows in squared_differences(points, pairs)])
    reaches = np.zeros((n_neighbors, len(points)))
    reaches[np.arange(len(pairs)) - targets.starts[pairs[:, 0]], pairs[:, 0]] = margin + distances
    return reaches


def energies(
    queries: Array,
    points: Array,
    class_sizes: Array,
    reaches: Array,
    margin: float,
    push: float,
    workers: Workers,
) -> Array:
    """Return the loss that each query would add to the training set, under each label.

    It has three parts: the pull of its targets, the impostors that it would have, and the rows to
    which it would be an impostor. The training ``points`` must be grouped by class.
    """
    n_classes, n_neighbors = len(class_sizes), len(reaches)
    bounds, centre = starts_of(class_sizes), points.mean(axis=0)
    points = points - centre
    norms = squared_norms(points)
    exists = np.arange(n_neighbors) < class_sizes[:, None]
    # A class too small to supply every target must not look cheaper for that.
    scale_up = n_neighbors / exists.sum(axis=1)

    def of_query(distances: Array) -> Array:
        nearest, own = np.empty((n_classes, n_neighbors)), np.empty((n_classes, 2))
        class_targets(distances, bounds, reaches, margin, nearest, own)
        nearest[~exists] = 0
        reach = (margin + nearest) * exists
        # Running sums give every class's hinges over all rows for the price of one sort.
        rising = np.sort(distances[distances < reach.max()])
        n_within = np.searchsorted(rising, reach)
        hinges = n_within * reach - np.concatenate([[0], np.cumsum(rising)])[n_within]
        as_anchor = (1 - push) * nearest.sum(axis=1) + push * (hinges.sum(axis=1) - own[:, 0])
        return scale_up * as_anchor + push * (own[:, 1].sum() - own[:, 1])

    def of_block(rows: slice) -> list[Array]:
        centred = queries[rows] - centre
        products = (-2 * centred) @ points.T
        lengths = squared_norms(centred)
        return [
            of_query(np.maximum(row + norms + length, 0))
            for row, length in zip(products, lengths, strict=True)
        ]

    blocks = row_blocks(len(queries), min(64, max(16, 4 * BLOCK_ENTRIES // len(points))))
    return np.vstack(workers.map(of_block, blocks))
