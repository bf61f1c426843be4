"""These functions compute distances between all rows, or between matching rows."""

import numpy as np
from numpy.typing import ArrayLike

from metriclearn._kernels.pairwise import finish_tile
from metriclearn._linalg import BLOCK_ENTRIES, dense, squared_norms
from metriclearn._threads import row_blocks, start_workers
from metriclearn._typing import Array, SamplesLike
from metriclearn.distances._inputs import check_operands


def pairwise_distances(
    A: SamplesLike,
    B: SamplesLike | None = None,
    *,
    matrix: ArrayLike | None = None,
    squared: bool = False,
    n_jobs: int | None = None,
) -> Array:
    """Compute the distance from every row of A to every row of B.

    Parameters
    ----------
    A : array-like or sparse matrix of shape (n_a, n_features)
        The first set of rows.
    B : array-like or sparse matrix of shape (n_b, n_features), optional
        The second set. It defaults to A, and the result is then exactly symmetric, with a zero
        diagonal.
    matrix : array-like of shape (n_features, n_features), optional
        A positive semidefinite M, for the distance sqrt((u - v)ᵀ M (u - v)). Defaults to the
        Euclidean distance.
    squared : bool, default=False
        Whether to return squared distances.
    n_jobs : int, optional
        The number of threads. None takes as many as BLAS is allowed, and -1 takes every core.

    Returns
    -------
    ndarray of shape (n_a, n_b)
        The distances, in float32 if both inputs are float32, and otherwise in float64.

    Examples
    --------
    >>> from metriclearn.distances import pairwise_distances
    >>> pairwise_distances([[0, 0], [3, 4]])
    array([[0., 5.],
           [5., 0.]])
    """
    left, right, dtype = check_operands(A, B, matrix)
    out = np.empty((left.shape[0], right.shape[0]), dtype)
    side = min(384, max(16, BLOCK_ENTRIES // left.shape[1]))
    centre = np.asarray(right[:: max(1, right.shape[0] // 256)].mean(axis=0), left.dtype).ravel()
    trusted = 1e-2 if left.dtype == np.float32 else 1e-4

    def fill(rows: slice) -> None:
        a = np.array(dense(left[rows]), order="C")
        centred_a = a - centre
        norms_a = squared_norms(centred_a)
        for columns in row_blocks(right.shape[0], side):
            if B is None and columns.start < rows.start:
                continue
            b = np.array(dense(right[columns]), order="C")
            centred_b = b - centre
            tile = centred_a @ centred_b.T
            finish_tile(tile, a, b, norms_a, squared_norms(centred_b), trusted)
            if not squared:
                np.sqrt(tile, out=tile)
            if B is None and columns == rows:
                tile = np.minimum(tile, tile.T)
            elif B is None:
                out[columns, rows] = tile.T
            out[rows, columns] = tile

    with start_workers(n_jobs) as workers:
        workers.map(fill, row_blocks(left.shape[0], side))
    return out


def paired_distances(
    A: SamplesLike,
    B: SamplesLike,
    *,
    matrix: ArrayLike | None = None,
    squared: bool = False,
    n_jobs: int | None = None,
) -> Array:
    """Compute the distance from each row of A to the same row of B.

    Parameters
    ----------
    A : array-like or sparse matrix of shape (n_pairs, n_features)
        The first row of each pair.
    B : array-like or sparse matrix of shape (n_pairs, n_features)
        The second row of each pair.
    matrix : array-like of shape (n_features, n_features), optional
        A positive semidefinite M, for the distance sqrt((u - v)ᵀ M (u - v)). Defaults to the
        Euclidean distance.
    squared : bool, default=False
        Whether to return squared distances.
    n_jobs : int, optional
        The number of threads. None takes as many as BLAS is allowed, and -1 takes every core.

    Returns
    -------
    ndarray of shape (n_pairs,)
        The distances, in float32 if both inputs are float32, and otherwise in float64.

    Examples
    --------
    >>> from metriclearn.distances import paired_distances
    >>> paired_distances([[0, 0]], [[3, 4]], matrix=[[1, 0], [0, 0]])
    array([3.])
    """
    if B is None:
        raise ValueError("B must hold one row for each row of A, not None.")
    left, right, dtype = check_operands(A, B, matrix)
    if left.shape[0] != right.shape[0]:
        raise ValueError(
            f"A and B must have the same number of rows, not {left.shape[0]} and {right.shape[0]}."
        )

    def measure(rows: slice) -> Array:
        return squared_norms(np.subtract(dense(left[rows]), dense(right[rows]), dtype=np.float64))

    with start_workers(n_jobs) as workers:
        blocks = row_blocks(left.shape[0], BLOCK_ENTRIES // 8 // left.shape[1])
        squares = np.concatenate(workers.map(measure, blocks))
    return (squares if squared else np.sqrt(squares)).astype(dtype, copy=False)
