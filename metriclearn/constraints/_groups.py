"""Triplets that reach across groups, so that a metric learns the class and not the group."""

import numpy as np

from metriclearn._linalg import BLOCK_ENTRIES
from metriclearn._threads import row_blocks
from metriclearn._typing import Array, Samples
from metriclearn.distances import pairwise_distances

N_IMPOSTORS = 15


def _nearest(table: Array, is_allowed: Array, count: int) -> Array:
    """Return the columns of each row's least allowed entries, or -1 where there are too few."""
    table = np.where(is_allowed, table, np.inf)
    columns = np.argpartition(table, min(count, table.shape[1]) - 1, axis=1)[:, :count]
    return np.where(np.take_along_axis(is_allowed, columns, axis=1), columns, -1)


def triplets_across_groups(points: Samples, labels: Array, groups: Array, n_targets: int) -> Array:
    """Join each row's nearest targets with its nearest impostors, all from other groups."""
    found = []
    for block in row_blocks(len(labels), BLOCK_ENTRIES // len(labels)):
        table = pairwise_distances(points[block], points)
        is_other, is_alike = groups[block, None] != groups, labels[block, None] == labels
        anchors = np.arange(block.start, block.stop)[:, None, None]
        targets = _nearest(table, is_other & is_alike, n_targets)[:, :, None]
        impostors = _nearest(table, is_other & ~is_alike, N_IMPOSTORS)[:, None]
        triplets = np.stack(np.broadcast_arrays(anchors, targets, impostors), -1).reshape(-1, 3)
        found.append(triplets[(triplets >= 0).all(axis=1)])
    if not sum(map(len, found)):
        raise ValueError(
            "No class has rows in two groups with another class beside them, so nothing shows "
            "what a new group of a class looks like. Leave groups out, or add more of them."
        )
    return np.vstack(found)
