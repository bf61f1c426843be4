"""This module finds target neighbours, which are a row's nearest rows of its own class."""

import warnings

import numpy as np
from numpy.typing import ArrayLike

from metriclearn._threads import Workers, start_workers
from metriclearn._typing import Array, Samples, SamplesLike
from metriclearn._validation import check_count, encode_labels
from metriclearn.constraints._classes import ClassRanges, group_by_class
from metriclearn.constraints._sampling import NO_TWO_ALIKE
from metriclearn.distances import (
    PairList,
    check_operands,
    own_rows,
    pair_lengths,
    search_neighbors,
    starts_of,
)

# A class with more rows than this has enough blocks to occupy the threads by itself.
_LARGE_CLASS = 2048
# A target is remote if its squared distance is this many times the usual one.
REMOTE = 10


class SmallClassWarning(UserWarning):
    """Some classes have too few rows to give each row all its target neighbours."""


def check_class_sizes(sizes: Array, n_neighbors: int) -> None:
    if sizes.max() < 2:
        raise ValueError(NO_TWO_ALIKE)
    n_small = np.count_nonzero(sizes <= n_neighbors)
    if n_small:
        warnings.warn(
            f"{n_small} of {len(sizes)} classes have no more than "
            f"n_neighbors={n_neighbors} rows, so their rows get fewer target neighbours.",
            SmallClassWarning,
            stacklevel=3,
        )


def find_targets(X: Samples, classes: ClassRanges, n_neighbors: int, workers: Workers) -> PairList:
    """Find the target neighbours of every row of X, which must be in ``classes.order``."""
    counts = np.minimum(classes.sizes - 1, n_neighbors)
    starts = starts_of(np.repeat(counts, classes.sizes))
    targets = PairList(0, starts, np.empty(starts[-1], np.int32))

    def search(label: int, workers: Workers) -> None:
        rows = slice(*classes.bounds[label : label + 2])
        members = X[rows]
        skipped = own_rows(members.shape[0])
        _, nearest = search_neighbors(members, members, counts[label], skipped, workers)
        targets.partners[targets.span(rows)] = rows.start + nearest.ravel()

    is_large = classes.sizes > _LARGE_CLASS
    for label in np.flatnonzero(is_large):
        search(int(label), workers)
    small = np.flatnonzero(~is_large & (counts > 0)).tolist()
    workers.map(lambda label: search(label, Workers()), small)
    return targets


def remote_targets(points: Samples, lengths: Array, classes: Array) -> Array:
    """Mark the targets that lie far from their rows, if together they outweigh all others.

    The squared ``lengths`` come in runs of equal ``classes``. The usual length is the upper
    quartile of those above 0, or the median of a class that is more diffuse than that.
    """
    if not lengths.any():
        return np.zeros(len(lengths), bool)
    bounds = np.append(np.flatnonzero(np.diff(classes, prepend=-1)), len(classes))
    sizes = np.diff(bounds)
    medians = lengths[np.lexsort((lengths, classes))][bounds[:-1] + (sizes - 1) // 2]
    # A few rows say nothing about their class's spread, since one outlier is in all their pairs.
    medians = np.repeat(medians * (sizes >= 30), sizes)
    usual = np.maximum(np.quantile(lengths[lengths > 0], 0.75), medians)
    # Where most targets are near copies, the others must also be long beside random pairs.
    drawn = np.random.default_rng(0).integers(points.shape[0], size=(256, 2))
    is_remote = lengths > np.maximum(REMOTE * usual, np.median(pair_lengths(points, drawn)) / 2)
    return is_remote & (lengths[is_remote].sum() > lengths.sum() / 2)


def grouped_rows(
    X: SamplesLike, y: ArrayLike, n_neighbors: int, matrix: ArrayLike | None
) -> tuple[Samples, ClassRanges]:
    check_count("n_neighbors", n_neighbors)
    rows, _, _ = check_operands(X, None, matrix)
    classes = group_by_class(encode_labels(y, rows.shape[0])[1])
    check_class_sizes(classes.sizes, n_neighbors)
    return rows[classes.order], classes


def target_neighbors(
    X: SamplesLike,
    y: ArrayLike,
    n_neighbors: int = 3,
    *,
    matrix: ArrayLike | None = None,
    n_jobs: int | None = None,
) -> Array:
    """Pair each row with its nearest rows of the same class.

    Parameters
    ----------
    X : array-like or sparse matrix of shape (n_samples, n_features)
        The samples.
    y : array-like of shape (n_samples,)
        The class of each row.
    n_neighbors : int, default=3
        The number of target neighbours of each row. The rows of a class that is too small get
        fewer, with one warning.
    matrix : array-like of shape (n_features, n_features), optional
        A positive semidefinite M, for the distance sqrt((u - v)ᵀ M (u - v)). Defaults to the
        Euclidean distance.
    n_jobs : int, optional
        The number of threads. None takes as many as BLAS is allowed, and -1 takes every core.

    Returns
    -------
    ndarray of shape (m, 2)
        The indices of a row and its target, sorted by row and then by distance. If no class is too
        small, ``pairs[:, 1].reshape(-1, n_neighbors)`` is the table of targets.

    Examples
    --------
    >>> from metriclearn.constraints import target_neighbors
    >>> target_neighbors([[0], [1], [5], [7]], [0, 1, 0, 1], n_neighbors=1).tolist()
    [[0, 2], [1, 3], [2, 0], [3, 1]]
    """
    rows, classes = grouped_rows(X, y, n_neighbors, matrix)
    with start_workers(n_jobs) as workers:
        pairs = classes.order[find_targets(rows, classes, n_neighbors, workers).to_array()]
    return pairs[np.argsort(pairs[:, 0], kind="stable")]
