"""These scores judge how each query ranks the references."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from metriclearn._linalg import dense
from metriclearn._threads import row_blocks, start_workers
from metriclearn._typing import Array
from metriclearn._validation import check_count, read_labels
from metriclearn.distances import FlatIndex, check_operands, nearest_first, own_rows

# The references, and their labels.
References = tuple[ArrayLike, ArrayLike] | None


def _any_hit(hits: Array, r: Array) -> Array:
    return hits.max(axis=1)


def _precision(hits: Array, r: Array) -> Array:
    return hits.sum(axis=1) / r


def _average_precision(hits: Array, r: Array) -> Array:
    return (hits * hits.cumsum(axis=1)) @ (1 / np.arange(1, hits.shape[1] + 1)) / r


def _mean_over_queries(
    score: Callable[[Array, Array], Array],
    depth: int | None,
    embeddings: ArrayLike,
    y: ArrayLike,
    references: References,
    n_jobs: int | None,
) -> float:
    """Average ``score(hits, R)`` over the queries that have R > 0 references of their class.

    The hits are those among the ``depth`` nearest references, or among the R nearest.
    """
    others = None if references is None else references[0]
    queries, searched = map(dense, check_operands(embeddings, others, None)[:2])
    classes, codes = read_labels(y, len(queries))
    labels, skipped = codes, own_rows(len(queries))
    if references is not None:
        names, labels = read_labels(references[1], len(searched))
        numbers = {name: number for number, name in enumerate(classes.tolist())}
        labels = np.array([numbers.get(name, len(classes)) for name in names.tolist()])[labels]
        skipped[:] = 0
    n_relevant = np.bincount(labels, minlength=len(classes))[codes] - (references is None)
    counted = np.flatnonzero(n_relevant)
    if len(counted) == 0:
        raise ValueError("No query has a reference of its own class, so none can be scored.")
    k = min(depth or n_relevant.max(), len(searched) - (references is None))
    flat_index = FlatIndex(searched)

    def add_up(block: slice) -> float:
        rows = counted[block]
        matches = flat_index.search(queries[rows], np.full(len(rows), np.inf), k, skipped[rows])
        hits = labels[nearest_first(matches.distances, matches.indices, k)[1]] == codes[rows, None]
        if depth is None:
            hits &= np.arange(k) < n_relevant[rows, None]
        return float(score(hits, n_relevant[rows]).sum())

    with start_workers(n_jobs) as workers:
        blocks = row_blocks(len(counted), flat_index.query_block(4 * k))
        return sum(workers.map(add_up, blocks)) / len(counted)


def recall_at_k(
    embeddings: ArrayLike,
    y: ArrayLike,
    k: int = 5,
    *,
    references: References = None,
    n_jobs: int | None = None,
) -> float:
    """Compute the share of queries with a row of their class among the k nearest references.

    Queries with no reference of their class are left out. Ties go to the lower index.

    Parameters
    ----------
    embeddings : array-like of shape (n_queries, n_components)
        The embeddings of the queries.
    y : array-like of shape (n_queries,)
        The class of each query.
    k : int, default=5
        The number of nearest references to look at.
    references : tuple of (embeddings, labels), optional
        The references to search. By default, each query searches the other queries.
    n_jobs : int, optional
        The number of threads. None takes as many as BLAS is allowed, and -1 takes every core.

    Returns
    -------
    float
        The score, from 0 to 1. Higher is better.

    Examples
    --------
    >>> from metriclearn.metrics import recall_at_k
    >>> recall_at_k([[0], [2], [3], [9]], ["a", "a", "b", "b"], k=2)
    0.75
    """
    check_count("k", k)
    return _mean_over_queries(_any_hit, k, embeddings, y, references, n_jobs)


def precision_at_1(
    embeddings: ArrayLike, y: ArrayLike, *, references: References = None, n_jobs: int | None = None
) -> float:
    """Compute the share of queries whose nearest reference is of their class.

    Queries with no reference of their class are left out. Ties go to the lower index.

    Parameters
    ----------
    embeddings : array-like of shape (n_queries, n_components)
        The embeddings of the queries.
    y : array-like of shape (n_queries,)
        The class of each query.
    references : tuple of (embeddings, labels), optional
        The references to search. By default, each query searches the other queries.
    n_jobs : int, optional
        The number of threads. None takes as many as BLAS is allowed, and -1 takes every core.

    Returns
    -------
    float
        The score, from 0 to 1. Higher is better.

    Examples
    --------
    >>> from metriclearn.metrics import precision_at_1
    >>> precision_at_1([[0], [2], [3], [9]], ["a", "a", "b", "b"])
    0.5
    """
    return recall_at_k(embeddings, y, 1, references=references, n_jobs=n_jobs)


def r_precision(
    embeddings: ArrayLike, y: ArrayLike, *, references: References = None, n_jobs: int | None = None
) -> float:
    """Compute the mean precision among the R nearest references.

    R is the number of references of the query's class. Queries with no reference of their class are
    left out. Ties go to the lower index.

    Parameters
    ----------
    embeddings : array-like of shape (n_queries, n_components)
        The embeddings of the queries.
    y : array-like of shape (n_queries,)
        The class of each query.
    references : tuple of (embeddings, labels), optional
        The references to search. By default, each query searches the other queries.
    n_jobs : int, optional
        The number of threads. None takes as many as BLAS is allowed, and -1 takes every core.

    Returns
    -------
    float
        The score, from 0 to 1. Higher is better.

    Examples
    --------
    >>> from metriclearn.metrics import r_precision
    >>> r_precision([[0], [2], [3], [9]], ["a", "a", "b", "b"])
    0.5
    """
    return _mean_over_queries(_precision, None, embeddings, y, references, n_jobs)


def map_at_r(
    embeddings: ArrayLike, y: ArrayLike, *, references: References = None, n_jobs: int | None = None
) -> float:
    """Compute the mean average precision among the R nearest references.

    R is the number of references of the query's class. A query scores the sum of (hits among the i
    nearest) / (i R) over the ranks i ≤ R that are hits. Queries with no reference of their class
    are left out. Ties go to the lower index.

    Parameters
    ----------
    embeddings : array-like of shape (n_queries, n_components)
        The embeddings of the queries.
    y : array-like of shape (n_queries,)
        The class of each query.
    references : tuple of (embeddings, labels), optional
        The references to search. By default, each query searches the other queries.
    n_jobs : int, optional
        The number of threads. None takes as many as BLAS is allowed, and -1 takes every core.

    Returns
    -------
    float
        The score, from 0 to 1. Higher is better.

    References
    ----------
    Musgrave, Belongie and Lim (2020). A Metric Learning Reality Check. ECCV.

    Examples
    --------
    >>> from metriclearn.metrics import map_at_r
    >>> map_at_r([[0], [2], [3], [9]], ["a", "a", "b", "b"])
    0.5
    """
    return _mean_over_queries(_average_precision, None, embeddings, y, references, n_jobs)
