"""The training rows behind a prediction, laid out for a reader."""

from collections.abc import Container
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from metriclearn._typing import Array
from metriclearn.tables._frames import with_native_type


class Explanation(NamedTuple):
    """The most similar training rows of some queries, nearest first, and what they contribute.

    For each query, the ``contributions`` and the ``remainders`` add up to the predicted number, or
    to the probability of the predicted class. With several outputs, the labels, contributions,
    adjustments, remainders and predictions have one more axis.

    Parameters
    ----------
    indices : ndarray of shape (n_queries, n_neighbors)
        The rows' positions in the training table, as ``iloc`` takes them.
    distances : ndarray of shape (n_queries, n_neighbors)
        Their learned distances from the query.
    labels : ndarray of shape (n_queries, n_neighbors)
        Their classes or numbers.
    shares : ndarray of shape (n_queries, n_neighbors, n_columns)
        Each column's share of the squared distance. The shares sum to 1, or are all 0 where the
        distance is. Under a full matrix, a column that makes up for another has a negative share.
    columns : list of str
        The names of the columns.
    weights : ndarray of shape (n_queries, n_neighbors)
        The rule predicts a weighted mean of all training labels, and these are the rows' weights.
        A kernel gives negative weights too, which is how it predicts beyond the labels nearby.
    contributions : ndarray of shape (n_queries, n_neighbors)
        Each weight times the row's number, or times 1 if it has the predicted class and else 0.
    adjustments : ndarray of shape (n_queries, n_neighbors)
        What the rule adds for the ways in which the query differs from the row.
    remainders : dict of ndarray of shape (n_queries,)
        "rest" is the contribution of all other rows. "trend" is what time adds to a later row,
        "range" what keeps a number within its bounds, and "calibration" what turns a class's
        score into a probability. Those that are 0 for every query are left out.
    predictions : ndarray of shape (n_queries,)
        The predicted classes or numbers.
    cells : dict of ndarray of shape (n_queries, 1 + n_neighbors)
        For each column that you have not ignored, the query's own value and then the rows'.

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
    weights: Array
    contributions: Array
    adjustments: Array
    remainders: dict[str, Array]
    predictions: Array
    cells: dict[str, Array]

    def to_frame(self) -> Any:
        """Lay the explanation out as a table.

        Returns
        -------
        pandas.DataFrame
            Indexed by "query" and "rank". Each query has the lines "query", 1, 2 and so on, and
            then those of the remainders. The columns are "row", "label", "distance", "weight",
            "contribution", "adjustment" and "prediction", then the table's own, and then "share
            of" each. A column of the table whose name is taken gets " (column)" added to it.
        """
        n_queries, n_neighbors = self.indices.shape
        ranks = ["query", *range(1, n_neighbors + 1), *self.remainders]
        lines = np.arange(n_queries * len(ranks)).reshape(n_queries, -1)

        def column(values: Array, first_line: int = 1) -> Any:
            places = lines[:, first_line : first_line + values.shape[1]].ravel()
            # Whole numbers and booleans keep their type beside the empty cells.
            flat = pd.array(values.ravel()) if values.dtype.kind in "iub" else values.ravel()
            return pd.Series(flat, places).reindex(lines.ravel())

        def by_output(name: str, values: Array, first_line: int = 1) -> dict[str, Any]:
            outputs = np.moveaxis(values.reshape(*values.shape[:2], -1), 2, 0)
            names = [name] if len(outputs) == 1 else [f"{name} {i}" for i in range(len(outputs))]
            return {n: column(each, first_line) for n, each in zip(names, outputs, strict=True)}

        remainders = np.stack(list(self.remainders.values()), axis=1)
        account = {
            "row": column(self.indices),
            **by_output("label", self.labels),
            "distance": column(self.distances),
            "weight": column(np.c_[self.weights, 1 - self.weights.sum(axis=1)]),
            **by_output("contribution", np.concatenate([self.contributions, remainders], axis=1)),
            **by_output("adjustment", self.adjustments),
            **by_output("prediction", self.predictions[:, None], 0),
        }
        named = enumerate(self.columns)
        shares = {f"share of {name}": column(self.shares[..., place]) for place, name in named}
        cells = {
            name + " (column)" * (name in account or name in shares): column(values, 0)
            for name, values in self.cells.items()
        }
        # The levels are given, since pandas would try to sort the ranks.
        codes = np.divmod(lines.ravel(), len(ranks))
        index = pd.MultiIndex([range(n_queries), ranks], codes, names=["query", "rank"])
        return pd.DataFrame(account | cells | shares).set_axis(index)


def plain_cells(frame: Any, kinds: dict[str, str], shown: Container[str]) -> dict[str, Array]:
    """Copy the columns into arrays of numbers or of text, but for ignored ones not ``shown``."""
    cells: dict[str, Any] = {}
    for (name, kind), (_, column) in zip(kinds.items(), frame.items(), strict=True):
        if kind != "ignored" or name in shown:
            column = with_native_type(column)
            cells[name] = np.array(column)
            if cells[name].dtype.kind not in "iufb":
                cells[name] = np.where(column.isna(), None, column.astype(str).to_numpy(object))
    return cells


def side_by_side(asked: Array, known: Array | None, indices: Array) -> Array:
    """Put a column's cells of the queries before those of their neighbours, if those were kept."""
    found = np.full(indices.shape, None) if known is None else known[indices]
    return np.column_stack([asked, found])
