"""Small clusters around the rows that have answers, so that an answer speaks for its neighbours."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from metriclearn._linalg import squared_norms
from metriclearn._threads import Workers
from metriclearn._typing import Array
from metriclearn.constraints import Answers
from metriclearn.distances import search_neighbors

N_ROUNDS = 6
# A tied centre moves this share of the way from its row to the mean of its cell.
DRIFT = 0.5


def nearest(centres: Array, points: Array, workers: Workers) -> tuple[Array, Array]:
    """Return each point's squared distance to the nearest centre, and that centre."""
    nothing = np.zeros((len(points), 2), np.intp)
    squares, places = search_neighbors(centres, points, 1, nothing, workers)
    return squares[:, 0], places[:, 0]


def means_by(labels: Array, points: Array, weights: Array, n_labels: int) -> tuple[Array, Array]:
    """Return the weighted mean and the total weight of each label's points."""
    members = sparse.csr_array((weights, (labels, np.arange(len(labels)))), (n_labels, len(labels)))
    totals = np.bincount(labels, weights, n_labels)
    return members @ points / np.where(totals, totals, 1)[:, None], totals


def _seed_rows(points: Array, squares: Array, count: int, generator: np.random.Generator) -> Array:
    """Draw rows by k-means++, given the squared distances to the centres that exist."""
    rows: list[int] = []
    while len(rows) < count and squares.any():
        rows.append(generator.choice(len(points), p=squares / squares.sum()))
        squares = np.minimum(squares, squared_norms(points - points[rows[-1]]))
    return np.array(rows, np.intp)


class Cells(NamedTuple):
    """Each cell's centre, the row that stands for it, and the cell of each row."""

    centres: Array
    rows: Array
    of_rows: Array


def make_cells(
    points: Array, answers: Answers, n_free: int, generator: np.random.Generator, workers: Workers
) -> Cells:
    """Run k-means with a centre tied to each row that has an answer, and some free ones."""
    tied = np.unique(answers.pairs)
    first = tied if len(tied) else generator.integers(len(points), size=1)
    seeds = _seed_rows(points, nearest(points[first], points, workers)[0], n_free, generator)
    centres = points[np.r_[first, seeds]]
    for step in range(N_ROUNDS):
        squares, of_rows = nearest(centres, points, workers)
        of_rows[tied], squares[tied] = np.arange(len(tied)), -1
        kept, of_rows = np.unique(of_rows, return_inverse=True)
        centres = centres[kept]
        if step + 1 < N_ROUNDS:
            centres = means_by(of_rows, points, np.ones(len(points)), len(kept))[0]
            centres[: len(tied)] += (1 - DRIFT) * (points[tied] - centres[: len(tied)])
    order = np.lexsort((squares, of_rows))
    return Cells(centres, order[np.searchsorted(of_rows[order], np.arange(len(centres)))], of_rows)
