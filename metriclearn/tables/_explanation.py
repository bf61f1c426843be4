"""Similar training rows, and what each column adds to a distance or a prediction."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from metriclearn._threads import row_blocks
from metriclearn._typing import Array
from metriclearn.base import LinearLearner
from metriclearn.tables._selection import embed_rows

# Importances cost about this many predictions.
N_SHUFFLED_ROWS = 6000


class Explanation(NamedTuple):
    """The most similar training rows of some queries, nearest first.

    Parameters
    ----------
    indices : ndarray of shape (n_queries, n_neighbors)
        The rows' positions in the training table, as ``iloc`` takes them.
    distances : ndarray of shape (n_queries, n_neighbors)
        Their learned distances from the query.
    labels : ndarray of shape (n_queries, n_neighbors) or (n_queries, n_neighbors, n_outputs)
        Their classes or numbers.
    shares : ndarray of shape (n_queries, n_neighbors, n_columns)
        Each column's share of the squared distance. The shares sum to 1, or are all 0 where the
        distance is. Under a full matrix, a column that makes up for another has a negative share.
    columns : list of str
        The names of the columns.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from metriclearn import MetricClassifier
    >>> X, y = load_iris(return_X_y=True, as_frame=True)
    >>> MetricClassifier().fit(X[1:], y[1:]).explain(X[:1], n_neighbors=3).labels
    array([[0, 0, 0]])
    """

    indices: Array
    distances: Array
    labels: Array
    shares: Array
    columns: list[str]

    def to_frame(self) -> Any:
        """Lay the explanation out as a table.

        Returns
        -------
        pandas.DataFrame
            A row for each query and rank, with the columns "row", "label" and "distance", and
            then "share of" each column of the training table.
        """
        import pandas as pd

        n_queries, n_neighbors = self.indices.shape
        labels = self.labels.reshape(self.indices.size, -1).T
        shares = self.shares.reshape(self.indices.size, -1).T
        label_names = ["label"] if len(labels) == 1 else [f"label {i}" for i in range(len(labels))]
        table = {
            "row": self.indices.ravel(),
            **dict(zip(label_names, labels, strict=True)),
            "distance": self.distances.ravel(),
            **{f"share of {name}": each for name, each in zip(self.columns, shares, strict=True)},
        }
        ranks = [range(n_queries), range(1, n_neighbors + 1)]
        return pd.DataFrame(table, pd.MultiIndex.from_product(ranks, names=["query", "rank"]))


def _moves(
    learner: Any, sources: Array, first: Array, second: Array
) -> Iterator[tuple[int, Array]]:
    """Yield each column, and how far back ``first`` moves if it takes that column of ``second``."""
    is_linear = isinstance(learner, LinearLearner)
    points = None if is_linear else embed_rows(learner, first)
    for column in np.unique(sources):
        own = sources == column
        if is_linear:
            differences = first[:, own].astype(np.float64) - second[:, own]
            yield column, differences @ learner.components_[:, own].T
        else:
            yield column, points - embed_rows(learner, np.where(own, second, first))


def distance_shares(
    learner: Any, sources: Array, n_columns: int, first: Array, second: Array
) -> Array:
    """Split the squared distances between encoded rows among the original columns.

    A column's part is its move's inner product with the sum of all moves. For a linear learner
    that is its Shapley value, and the parts add up to the squared distance.
    """
    whole = sum(move for _, move in _moves(learner, sources, first, second))
    parts = np.zeros((len(first), n_columns))
    for column, move in _moves(learner, sources, first, second):
        parts[:, column] = np.einsum("ij,ij->i", move, whole)
    return _as_shares(parts)


def column_importances(
    predict: Callable[[Array], Array], sources: Array, n_columns: int, rows: Array, weights: Array
) -> Array:
    """Return each column's share of the mean squared change in predictions when it is shuffled."""
    columns, generator = np.unique(sources), np.random.default_rng(0)
    size = min(len(rows), int(np.clip(N_SHUFFLED_ROWS // len(columns), 32, 512)))
    first, second = rows[generator.choice(len(rows), (2, size), p=weights / weights.sum())]
    unchanged, parts = predict(first), np.zeros(n_columns)
    for block in row_blocks(len(columns), 2048 // size):
        shuffled = [np.where(sources == column, second, first) for column in columns[block]]
        changes = predict(np.vstack(shuffled)).reshape(-1, *unchanged.shape) - unchanged
        parts[columns[block]] = (changes**2).sum(axis=(1, 2))
    return _as_shares(parts)


def _as_shares(parts: Array) -> Array:
    totals = parts.sum(axis=-1, keepdims=True)
    return parts / np.where(totals > 0, totals, np.inf)
