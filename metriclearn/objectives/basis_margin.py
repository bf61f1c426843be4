"""The SCML objective, with its dual bound."""

from typing import NamedTuple

import numpy as np

from metriclearn._linalg import cholesky, psd_factor
from metriclearn._typing import Array
from metriclearn.objectives.hinge import Hinge


class WeightPoint(NamedTuple):
    value: float  # with the hinge rounded
    gradient: Array
    exact: float
    bound: float
    rounding_gap: float  # the part of the duality gap that only a narrower rounding can close


class BasisMargin:
    """``Σ w + hinge(Σ w b bᵀ)`` over weights w ≥ 0, one for each row b of ``basis``.

    The matrix is formed first, so no table of triplets × bases is held.
    """

    def __init__(self, hinge: Hinge, basis: Array) -> None:
        self._hinge, self._basis, self._push = hinge, basis, 1.0

    def soften(self, lowest: float) -> None:
        """The optimal multipliers sum to the optimum, so steeper hinges only add stiffness."""
        self._push = min(1.0, 4 * lowest / (self._hinge.margin * self._hinge.least_weight))

    def factor(self, weights: Array) -> Array:
        rows = np.sqrt(weights[weights > 0, None]) * self._basis[weights > 0]
        if len(rows) <= rows.shape[1]:
            return rows if len(rows) else np.zeros((1, rows.shape[1]))
        upper = cholesky(rows.T @ rows)
        return psd_factor(rows.T @ rows) if upper is None else upper

    def evaluate(self, weights: Array, width: float) -> WeightPoint:
        sums = self._hinge.evaluate(self.factor(weights), width, np.float64)
        slopes = self._push * np.einsum("kj,kj->k", self._basis @ sums.gradient, self._basis)
        gain, cost = self._push * self._hinge.margin * sums.slopes, float(weights.sum())
        # Shrunk until no basis can lower the Lagrangian, the multipliers give a bound.
        bound = gain / max(1.0, -slopes.min())
        rounding_gap = sums.exact - gain - float(slopes @ weights)
        rounded = cost + self._push * sums.rounded
        return WeightPoint(rounded, 1 + slopes, cost + sums.exact, bound, rounding_gap)
