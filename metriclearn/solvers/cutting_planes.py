"""Minimise a sum of hinges by solving exactly over a growing list of them."""

from collections.abc import Callable
from typing import Protocol

import numpy as np

from metriclearn._typing import Array
from metriclearn.solvers.solution import History, Solution, relative_gap


class ListableObjective(Protocol):
    """A sum of hinges that can list its worst triplets, as ``objectives.large_margin`` does."""

    def total(self, factor: Array) -> float: ...
    def near_triplets(self, factor: Array) -> tuple[Array, Array]: ...
    def largest_multiplier(self, lowest: float) -> float: ...
    def bound_from(self, triplets: Array, multipliers: Array) -> float: ...


def _worst_of_each_anchor(anchors: Array, quota: int) -> Array:
    """Choose positions in a list that has the worst first, evenly among the anchors."""
    order = np.argsort(anchors, kind="stable")
    ranks = np.empty(len(anchors), np.intp)
    ranks[order] = np.arange(len(anchors)) - np.searchsorted(anchors[order], anchors[order])
    return np.argsort(ranks, kind="stable")[:quota]


def _is_among(triplets: Array, others: Array) -> Array:
    _, labels = np.unique(np.vstack([triplets, others]), axis=0, return_inverse=True)
    return np.isin(labels.ravel()[: len(triplets)], labels.ravel()[len(triplets) :])


def minimise_by_cuts(
    objective: ListableObjective,
    solve: Callable[[Array, Array], tuple[Array, Array]],
    factor: Array,
    tol: float,
    max_iter: int,
    history: History,
) -> Solution:
    """Add violated triplets to a list, and solve for that list, until the gap is small.

    ``solve`` turns triplets and their costs into the optimal factor and multipliers.
    """
    triplets, weights = np.empty((0, 3), np.intp), np.empty(0)
    best, lowest, bound, gap, n_iter = factor, objective.total(factor), 0.0, 1.0, 0
    while gap > tol and n_iter < max_iter:
        near, near_weights = objective.near_triplets(factor)
        new = np.flatnonzero(~_is_among(near, triplets))
        if len(new) == 0 and n_iter:
            break
        # Dropping slack triplets keeps the program small. It stops, so that rounds cannot cycle.
        kept = _is_among(triplets, near) | (n_iter >= 8)
        new = new[_worst_of_each_anchor(near[new, 0], max(1000, kept.sum()))]
        triplets = np.vstack([triplets[kept], near[new]])
        weights = np.concatenate([weights[kept], near_weights[new]])
        n_iter += 1
        factor, multipliers = solve(triplets, objective.largest_multiplier(lowest) * weights)
        bound = max(bound, objective.bound_from(triplets, multipliers))
        value = objective.total(factor)
        if value < lowest:
            best, lowest = factor, value
        gap = relative_gap(lowest, bound)
        history.record(n_iter, lowest, gap)
    return Solution(best, lowest, gap, gap <= tol, n_iter)
