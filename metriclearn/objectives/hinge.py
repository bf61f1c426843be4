"""The push term of LMNN: a sum of hinges over triplets, given by labels or by a list."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import DTypeLike

from metriclearn._typing import Array
from metriclearn.distances import PairList, Points


class HingeSums(NamedTuple):
    """The sums over a set of triplets that one evaluation gives."""

    exact: float
    smoothed: float
    slopes: float  # of the smoothed hinges
    tangent: float  # the hinges' arguments times those slopes
    gradient: Array  # of the smoothed sum, with respect to the matrix


class Hinge(Protocol):
    """The sum of ``[margin + d(anchor, target) - d(anchor, impostor)]₊`` over triplets.

    Huber smoothing replaces the corner by a parabola on ``[-width / 2, width / 2]``. Centred like
    this, it opens a quarter of the duality gap that one-sided smoothing would.
    """

    margin: float
    least_weight: float
    points: Points

    def renew(self, factor: Array, width: float, keep: bool) -> float | None:
        """Choose the working set, or add to it if ``keep`` is true.

        Return the exact sum over all triplets, if that came free. Shallow copies keep their sets.
        """

    def total(self, factor: Array) -> float:
        """Return the exact sum over all triplets, whatever it costs."""

    def evaluate(self, factor: Array, width: float, dtype: DTypeLike) -> HingeSums:
        """Sum over the working set."""

    def evaluate_thin(self, factor: Array, width: float, dtype: DTypeLike) -> HingeSums:
        """Do so with the factor times the gradient, which costs less if the factor has few rows."""

    def by_margin(self, factor: Array) -> Callable[[float], float]:
        """Return a cheap estimate of the total as a function of the margin."""

    def triplets(self, factor: Array, width: float) -> tuple[Array, Array, Array]:
        """Return the violated or nearly violated triplets, their weights and their excesses."""


class TripletList:
    """Weighted triplets, as the distinct ``pairs`` whose squared distances they compare."""

    def __init__(self, triplets: Array, weights: Array, margin: float, n_rows: int) -> None:
        self._weights, self._margin = weights, margin
        keys = triplets[:, :1] * n_rows + triplets[:, 1:]
        distinct, positions = np.unique(keys.ravel(), return_inverse=True)
        self._target_pair, self._impostor_pair = positions.reshape(-1, 2).T
        self.pairs = PairList.from_sorted(np.column_stack(np.divmod(distinct, n_rows)), n_rows)

    def shortfalls(self, distances: Array) -> Array:
        return distances[self._target_pair] - distances[self._impostor_pair]

    def weigh(self, distances: Array, width: float) -> HingeSums:
        """Sum the hinges, with the gradient with respect to the pairs' squared distances."""
        excess = self._margin + self.shortfalls(distances)
        slopes = np.clip(0.5 + excess / width, 0, 1)
        weighted = self._weights * slopes
        pair_weights = np.bincount(self._target_pair, weighted, len(distances))
        pair_weights -= np.bincount(self._impostor_pair, weighted, len(distances))
        return HingeSums(
            float(self._weights @ np.maximum(excess, 0)),
            float(weighted @ (excess + 0.5 * width * (1 - slopes))),
            float(weighted.sum()),
            float(weighted @ excess),
            pair_weights,
        )


class ListedHinge:
    """A :class:`Hinge` over listed triplets, all of which are in the working set."""

    def __init__(self, points: Points, triplets: Array, weights: Array, margin: float) -> None:
        self.points, self.margin = points, margin
        self._triplets, self._weights = triplets, weights
        self.least_weight = float(weights.min(initial=np.inf))
        self._list = TripletList(triplets, weights, margin, points.n_rows)

    def _shortfalls(self, factor: Array) -> Array:
        return self._list.shortfalls(self.points.measure(factor, self._list.pairs))

    def renew(self, factor: Array, width: float, keep: bool) -> float:
        return self.total(factor)

    def total(self, factor: Array) -> float:
        return self.by_margin(factor)(self.margin)

    def by_margin(self, factor: Array) -> Callable[[float], float]:
        shortfalls = self._shortfalls(factor)
        return lambda margin: float(self._weights @ np.maximum(margin + shortfalls, 0))

    def evaluate(self, factor: Array, width: float, dtype: DTypeLike) -> HingeSums:
        pairs = self._list.pairs
        sums = self._list.weigh(self.points.measure(factor, pairs, dtype), width)
        return sums._replace(gradient=self.points.scatter_of(pairs, sums.gradient, dtype))

    def evaluate_thin(self, factor: Array, width: float, dtype: DTypeLike) -> HingeSums:
        pairs, projected = self._list.pairs, self.points.project(factor, dtype)
        sums = self._list.weigh(pairs.squared_distances(projected), width)
        pairs.add_forces(projected, sums.gradient, forces := np.zeros_like(projected))
        return sums._replace(gradient=self.points.weighted_sums(forces)[: len(factor)])

    def triplets(self, factor: Array, width: float) -> tuple[Array, Array, Array]:
        excess = self.margin + self._shortfalls(factor)
        near = excess > -width / 2
        return self._triplets[near], self._weights[near], excess[near]
