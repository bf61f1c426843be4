"""What each original column adds to a distance or a prediction."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from metriclearn._threads import row_blocks
from metriclearn._typing import Array
from metriclearn.base import LinearLearner
from metriclearn.tables._selection import embed_rows

# Importances cost about this many predictions.
N_SHUFFLED_ROWS = 6000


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
