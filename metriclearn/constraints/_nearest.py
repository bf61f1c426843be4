"""These constraints join each row with its nearest rows of its own class and of others."""

import numpy as np

from metriclearn._threads import Workers
from metriclearn._typing import Array, Samples
from metriclearn.constraints._classes import ClassRanges
from metriclearn.constraints._targets import find_targets
from metriclearn.distances import own_rows, search_neighbors


def _as_pairs(anchors: Array, found: tuple[Array, Array]) -> Array:
    squares, partners = found
    row, place = np.nonzero(np.isfinite(squares))
    return np.column_stack([anchors[row], partners[row, place]])


def nearest_pairs(
    points: Array, classes: ClassRanges, anchors: Array, n_neighbors: int, workers: Workers
) -> tuple[Array, Array]:
    """Return similar and dissimilar pairs. Points are in ``classes.order``, and anchors sorted."""
    ranges, similar = classes.of_each_row()[anchors], []
    for own in np.split(np.arange(len(anchors)), np.flatnonzero(np.diff(ranges[:, 0])) + 1):
        start, end = ranges[own[0]]
        members, asked = points[start:end], anchors[own] - start
        k = min(n_neighbors, len(members))
        found = search_neighbors(members, members[asked], k, own_rows(end - start)[asked], workers)
        similar.append(start + _as_pairs(asked, found))
    k = min(n_neighbors, len(points))
    found = search_neighbors(points, points[anchors], k, ranges, workers)
    return np.vstack(similar), _as_pairs(anchors, found)


def nearest_triplets(
    points: Samples, classes: ClassRanges, n_targets: int, n_impostors: int, workers: Workers
) -> Array:
    """Join each row's targets with each of its nearest rows of other classes."""
    targets = find_targets(points, classes, n_targets, workers).to_array()
    k = min(n_impostors, points.shape[0])
    squares, impostors = search_neighbors(points, points, k, classes.of_each_row(), workers)
    pair, place = np.nonzero(np.isfinite(squares)[targets[:, 0]])
    return np.column_stack([targets[pair], impostors[targets[pair, 0], place]])
