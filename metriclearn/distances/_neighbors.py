"""This module finds exact nearest neighbours among dense or sparse rows."""

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from metriclearn._linalg import BLOCK_ENTRIES, dense
from metriclearn._threads import Workers, row_blocks, start_workers
from metriclearn._typing import Array, Samples, SamplesLike
from metriclearn._validation import check_count
from metriclearn.distances._flat_index import FlatIndex
from metriclearn.distances._inputs import check_operands
from metriclearn.distances._tree_index import TreeIndex, fastest_index, repays_tree


def nearest_first(squares: Array, indices: Array, k: int) -> tuple[Array, Array]:
    order = np.lexsort((indices, squares))[:, :k]
    rows = np.arange(len(order))[:, None]
    return squares[rows, order], indices[rows, order]


def _search_dense(
    references: Array, queries: Samples, k: int, skipped: Array, workers: Workers
) -> tuple[Array, Array]:
    """Search dense references, and give an infinite distance where fewer than k are found."""
    squares = np.empty((len(skipped), k))
    indices = np.empty((len(skipped), k), np.intp)
    index: FlatIndex | TreeIndex = FlatIndex(references)

    def search(rows: Array) -> None:
        radii = np.full(len(rows), np.inf)
        matches = index.search(dense(queries[rows]), radii, k, skipped[rows])
        matches.distances[np.arange(k) >= matches.counts[:, None]] = np.inf
        squares[rows], indices[rows] = nearest_first(matches.distances, matches.indices, k)

    order = np.arange(len(skipped))
    if len(references) > 2048 and len(order):
        search(tried := order[:: -(-len(order) // 8)])
        radius = float(np.median(squares[tried, -1]))
        n_dense = 0 if sparse.issparse(queries) else len(order)
        if repays_tree(n_dense, *references.shape) or not index.resolves(radius):
            index = fastest_index(references, n_dense, radius)
            order = index.in_search_order(queries, order)
    workers.map(search, [order[block] for block in row_blocks(len(order), index.query_block(k))])
    return squares, indices


def search_neighbors(
    references: Samples, queries: Samples, k: int, skipped: Array, workers: Workers
) -> tuple[Array, Array]:
    """Return the squared distances and indices of each query's k nearest references.

    Query q ignores the references in ``range(*skipped[q])``.
    """
    if not sparse.issparse(references):
        return _search_dense(references, queries, k, skipped, workers)
    squares, indices = np.empty((len(skipped), 0)), np.empty((len(skipped), 0), np.intp)
    n_rows, n_columns = references.shape
    squared_queries = queries.power(2) if sparse.issparse(queries) else queries**2
    part_size = max(
        BLOCK_ENTRIES // n_columns, np.sqrt(BLOCK_ENTRIES / (1 + references.nnz / n_rows))
    )
    for part in row_blocks(n_rows, int(part_size)):
        # Columns that are empty in this part add the same amount to all of a query's distances.
        rows = references[part]
        filled = np.union1d(rows.indices, [0])
        is_empty = np.ones(n_columns)
        is_empty[filled] = 0
        found, where = _search_dense(
            dense(rows[:, filled]), queries[:, filled], k, skipped - part.start, workers
        )
        found += (squared_queries @ is_empty)[:, None]
        squares, indices = nearest_first(
            np.hstack([squares, found]), np.hstack([indices, where + part.start]), k
        )
    return squares, indices


def own_rows(n_rows: int) -> Array:
    """Return the ranges to skip so that no row is its own neighbour."""
    return np.arange(n_rows)[:, None] + np.array([0, 1])


def nearest_neighbors(
    X: SamplesLike,
    queries: SamplesLike | None = None,
    n_neighbors: int = 5,
    *,
    matrix: ArrayLike | None = None,
    n_jobs: int | None = None,
) -> tuple[Array, Array]:
    """Find each query's exact nearest rows of X, without holding all the distances.

    Parameters
    ----------
    X : array-like or sparse matrix of shape (n_samples, n_features)
        The rows to search.
    queries : array-like or sparse matrix of shape (n_queries, n_features), optional
        The rows whose neighbours are wanted. They default to the rows of X, none of which is then
        its own neighbour.
    n_neighbors : int, default=5
        The number of neighbours of each query.
    matrix : array-like of shape (n_features, n_features), optional
        A positive semidefinite M, for the distance sqrt((u - v)ᵀ M (u - v)). Defaults to the
        Euclidean distance.
    n_jobs : int, optional
        The number of threads. None takes as many as BLAS is allowed, and -1 takes every core.

    Returns
    -------
    distances : ndarray of shape (n_queries, n_neighbors)
        The distances in ascending order. Among equal distances the lower index comes first.
    indices : ndarray of shape (n_queries, n_neighbors)
        The neighbours' rows in X.

    Examples
    --------
    >>> from metriclearn.distances import nearest_neighbors
    >>> nearest_neighbors([[0], [2], [7]], [[6]], n_neighbors=2)
    (array([[1., 4.]]), array([[2, 1]]))
    """
    check_count("n_neighbors", n_neighbors)
    references, asked, dtype = check_operands(X, queries, matrix)
    n_available = references.shape[0] - (queries is None)
    if n_neighbors > n_available:
        raise ValueError(f"n_neighbors={n_neighbors}, but only {n_available} rows can be found.")
    n_queries = asked.shape[0]
    skipped = own_rows(n_queries) if queries is None else np.zeros((n_queries, 2), np.intp)
    with start_workers(n_jobs) as workers:
        squares, indices = search_neighbors(references, asked, n_neighbors, skipped, workers)
    return np.sqrt(squares).astype(dtype, copy=False), indices
