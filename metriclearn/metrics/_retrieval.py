"""Scores of the ranking that each query gives the references."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from metriclearn._linalg import dense
from metriclearn._threads import row_blocks, start_workers
from metriclearn._typing import Array
from metriclearn._validation import check_count, read_labels
from metriclearn.distances._flat_index import FlatIndex
from metriclearn.distances._inputs import check_operands
from metriclearn.distances._neighbors import nearest_first, own_rows

# The references, and their labels.
References = tuple[ArrayLike, ArrayLike] | None


def _mean_over_queries(
    score: Callable[[Array, Array], Array],
    depth: int | None,
    encodings: ArrayLike,
    y: ArrayLike,
    references: References,
    n_jobs: int | None,
) -> float:
    """``score`` gets each query's hits down to ``depth``, or else down to R, and R itself."""
    others = None if references is None else references[0]
    queries, searched = map(dense, check_operands(encodings, others, None)[:2])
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
    encodings: ArrayLike,
    y: ArrayLike,
    k: int = 5,
    *,
    references: References = None,
    n_jobs: int | None = None,
) -> float:
    """The share of queries that have a row of their class among their k nearest references.

    Queries with no reference of their class are left out. Ties go to the lower index.

    Parameters
    ----------
    encodings : array-like of shape (n_queries, n_components)
    y : array-like of shape (n_queries,)
    k : int, default=5
    references : (encodings, labels), optional
        By default, each query searches the other queries.
    n_jobs : int, optional

    Examples
    --------
    >>> from metriclearn.metrics import recall_at_k
    >>> recall_at_k([[0], [2], [3], [9]], ["a", "a", "b", "b"], k=2)
    0.75
    """
    check_count("k", k)
    return _mean_over_queries(lambda hits, _: hits.max(axis=1), k, encodings, y, references, n_jobs)


def precision_at_1(
    encodings: ArrayLike, y: ArrayLike, *, references: References = None, n_jobs: int | None = None
) -> float:
    """The share of queries whose nearest reference is of their class: :func:`recall_at_k` at 1."""
    return recall_at_k(encodings, y, 1, references=references, n_jobs=n_jobs)


def r_precision(
    encodings: ArrayLike, y: ArrayLike, *, references: References = None, n_jobs: int | None = None
) -> float:
    """The mean of (hits among the R nearest) / R, where R references are of the query's class.

    The arguments are those of :func:`recall_at_k`.
    """
    return _mean_over_queries(
        lambda hits, r: hits.sum(axis=1) / r, None, encodings, y, references, n_jobs
    )


def map_at_r(
    encodings: ArrayLike, y: ArrayLike, *, references: References = None, n_jobs: int | None = None
) -> float:
    """The mean of Σ (hits among the i nearest) / (i R), over the ranks i ≤ R that are hits.

    R references are of the query's class. The arguments are those of :func:`recall_at_k`.
    """

    def average_precision(hits: Array, r: Array) -> Array:
        return (hits * hits.cumsum(axis=1)) @ (1 / np.arange(1, hits.shape[1] + 1)) / r

    return _mean_over_queries(average_precision, None, encodings, y, references, n_jobs)
