"""The SCML objective, with its dual bound."""

from typing import NamedTuple

import numpy as np

from metriclearn._linalg import cholesky, psd_factor
from metriclearn._typing import Array
from metriclearn.objectives.hinge import Hinge


class WeightPoint(NamedTuple):
    """The objective at one vector of weights."""

    value: float  # with the hinge Huber-smoothed
    gradient: Array
    exact: float
    bound: float
    smoothing_gap: float  # the part of the duality gap that only less smoothing can close


class BasisMargin(NamedTuple):
    """The objective ``Σ w + hinge(Σ w b bᵀ)``, with a weight w ≥ 0 for each row b of ``basis``.

    The matrix is formed first, so no table of triplets × bases is held.
    """

    hinge: Hinge
    basis: Array

    def factor(self, weights: Array) -> Array:
        rows = np.sqrt(weights[weights > 0, None]) * self.basis[weights > 0]
        if len(rows) <= rows.shape[1]:
            return rows if len(rows) else np.zeros((1, rows.shape[1]))
        upper = cholesky(rows.T @ rows)
        return psd_factor(rows.T @ rows) if upper is None else upper

    def evaluate(self, weights: Array, smoothing: float, lowest: float) -> WeightPoint:
        """Evaluate with a smoothed hinge, given the ``lowest`` objective reached so far."""
        # The optimal multipliers sum to the optimum, so steeper hinges only add stiffness.
        push = min(1.0, 4 * lowest / (self.hinge.margin * self.hinge.least_weight))
        sums = self.hinge.evaluate(self.factor(weights), smoothing, np.float64)
        slopes = push * np.einsum("kj,kj->k", self.basis @ sums.gradient, self.basis)
        offset, cost = push * self.hinge.margin * sums.slopes, float(weights.sum())
        # Shrunk until no basis can lower the Lagrangian, the multipliers give a bound.
        bound = offset / max(1.0, -slopes.min())
        smoothing_gap = sums.exact - offset - float(slopes @ weights)
        smoothed = cost + push * sums.smoothed
        return WeightPoint(smoothed, 1 + slopes, cost + sums.exact, bound, smoothing_gap)
