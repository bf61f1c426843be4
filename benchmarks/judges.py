"""Scores for a fitted map L, computed without metriclearn."""

from typing import Any

import numpy as np
from sklearn.metrics import euclidean_distances
from sklearn.neighbors import KNeighborsClassifier, NearestNeighbors

from benchmarks.data import Split


def knn_error(L: np.ndarray, split: Split) -> float:
    """Compute the 3-NN test error in percent."""
    voters = KNeighborsClassifier(3).fit(split.X @ L.T, split.y)
    return 100 * float(np.mean(voters.predict(split.X_test @ L.T) != split.y_test))


class LMNNObjective:
    """The published objective, over every triplet, with three Euclidean targets."""

    def __init__(self, X: np.ndarray, y: np.ndarray) -> None:
        self._X = X - X.mean(axis=0)
        self._members = [np.flatnonzero(y == label) for label in np.unique(y)]
        self._targets = [
            NearestNeighbors(n_neighbors=3).fit(X[rows]).kneighbors(return_distance=False)
            for rows in self._members
        ]

    def __call__(self, L: np.ndarray) -> float:
        mapped, total = self._X @ L.T, 0.0
        for rows, targets in zip(self._members, self._targets, strict=True):
            own, others = mapped[rows], np.delete(mapped, rows, axis=0)
            pulls = np.square(own[:, None] - own[targets]).sum(axis=2)
            total += pulls.sum()
            for block in np.array_split(np.arange(len(rows)), len(rows) // 200 + 1):
                apart = euclidean_distances(own[block], others, squared=True)
                row, other = np.nonzero(apart < 1 + pulls[block].max(axis=1, keepdims=True))
                total += (1 + pulls[block][row] - apart[row, other, None]).clip(0).sum()
        return total / 2


def mmc_objective(L: np.ndarray, problem: dict[str, Any]) -> float:
    """The published objective, after scaling L to meet the constraint."""
    first, second = (problem["X"] @ L.T)[problem["pairs"].T]
    squares = np.square(first - second).sum(axis=1)
    return float(squares[problem["same"]].sum() / np.sqrt(squares[~problem["same"]]).sum() ** 2)
