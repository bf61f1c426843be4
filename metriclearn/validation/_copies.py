"""Finding the rows that are copies or near copies of each other."""

import numpy as np
from scipy import sparse
from scipy.spatial import KDTree

from metriclearn._linalg import BLOCK_ENTRIES, dense, squared_norms
from metriclearn._threads import row_blocks
from metriclearn._typing import Array, Samples
from metriclearn.constraints import linked_groups

# A random projection this narrow keeps the ratios of distances well enough, and suits a tree.
N_DIMENSIONS = 12
# Near copies lie within this share of the data's spread, and of the way to the next other row.
NEARNESS = 0.05
# Near copies that outnumber this share of the rows are a tight class instead.
LARGEST_SHARE = 0.1
# Equal rows are copies if they are this many times as common as their values would make them.
EXCESS = 20
MOST_SCALING_ROWS = 2000


def _project(X: Samples) -> Array:
    """Map the rows to a few dimensions, in which each column counts by its usual range."""
    directions = np.random.default_rng(0).normal(size=(X.shape[1], N_DIMENSIONS))
    if sparse.issparse(X):
        return X @ directions
    keys = np.einsum("ij,j->i", X, directions[:, 0])
    sample = X[np.argsort(keys)[:: -(-len(X) // MOST_SCALING_ROWS)]].astype(float)
    low, middle, high = np.quantile(sample, [0.05, 0.5, 0.95], axis=0)
    ranges = np.where(high > low, high - low, X.max(axis=0).astype(float) - X.min(axis=0))
    ranges[ranges == 0] = 1
    if X.shape[1] <= N_DIMENSIONS:
        return (X - middle) / ranges
    # Unlike BLAS, einsum rounds a row in the same way wherever it stands.
    scaled = np.ascontiguousarray(directions.T / ranges)
    blocks = row_blocks(len(X), BLOCK_ENTRIES // X.shape[1])
    return np.vstack([np.einsum("ij,kj->ik", X[block] - middle, scaled) for block in blocks])


def _by_chance(X: Samples, rows: Array, counts: Array) -> Array:
    """Say for each given row whether its columns have so few values that it repeats by chance."""
    expected = np.full(len(rows), float(X.shape[0]))
    columns = X.tocsc() if sparse.issparse(X) else X
    for number in np.unique(X[rows].indices) if sparse.issparse(X) else range(X.shape[1]):
        column = dense(columns[:, [number]]).ravel()
        values, frequencies = np.unique(column, return_counts=True)
        shares = frequencies[np.searchsorted(values, column[rows])] / len(column)
        # The zeros of a one-hot category say nothing that its 1 does not.
        expected *= np.where(shares > 0.5, 1, shares)
        if (EXCESS * expected < counts).all():
            break
    return EXCESS * expected >= counts


def _tight_clusters(points: Array) -> Array:
    """Number distinct points, so that a cluster far tighter than its surroundings has one number.

    Clusters grow by joining their nearest, in rounds, so they may have any number of members.
    """
    reach = NEARNESS * np.sqrt(np.median(squared_norms(points - np.median(points, axis=0))))
    found, clusters, centres = np.arange(len(points)), np.arange(len(points)), points
    tree = KDTree(centres)
    while True:
        # A neighbour that is up to twice too far serves as well, and is found much sooner.
        seconds = tree.query(centres, [2], eps=1, distance_upper_bound=3 * reach)
        gaps, nearest = map(np.ravel, seconds)
        near = np.flatnonzero(np.isfinite(gaps))
        # An outsider waits until the far closer points beside it have joined each other.
        near = near[gaps[near] <= 8 * gaps[nearest[near]]]
        joined = linked_groups(np.column_stack([near, nearest[near]]), len(centres))
        if joined.max() + 1 == len(centres):
            return found
        clusters = joined[clusters]
        sizes = np.bincount(clusters)
        centres = np.column_stack([np.bincount(clusters, axis) / sizes for axis in points.T])
        radii = np.sqrt(np.bincount(clusters, squared_norms(points - centres[clusters])) / sizes)
        is_tight = (sizes > 1) & (sizes <= max(2, LARGEST_SHARE * len(points))) & (radii <= reach)
        tree = KDTree(centres)
        around = centres[is_tight], radii[is_tight] / NEARNESS
        is_tight[is_tight] = tree.query_ball_point(*around, return_length=True) == 1
        found = np.where(is_tight[clusters], found.max() + 1 + clusters, found)


def find_copies(X: Samples) -> Array:
    """Return units in which the copies and near copies of a row share a number.

    Rows that repeat by chance, as in a table of a few categories, stay apart: new rows will repeat
    them too. A target in one more column helps to tell the two cases apart. The numbers follow the
    rows' values, and not their order.
    """
    if sparse.issparse(X):
        X = dense(X) if X.shape[0] * X.shape[1] <= 4 * BLOCK_ENTRIES else sparse.csr_array(X)
    points, first, equal, counts = np.unique(
        _project(X), axis=0, return_index=True, return_inverse=True, return_counts=True
    )
    equal, is_chance = equal.ravel(), counts > 1
    if is_chance.any():
        is_chance[is_chance] = _by_chance(X, first[is_chance], counts[is_chance])
    own = np.where(is_chance[equal], 1 + np.arange(len(equal)), 0)
    keys = _tight_clusters(points)[equal].astype(np.int64) * (1 + len(equal)) + own
    return np.unique(keys, return_inverse=True)[1]
