"""The graphical lasso behind SDML, through its dual."""

from typing import NamedTuple

import numpy as np

from metriclearn._linalg import cholesky, cholesky_inverse, log_det
from metriclearn._typing import Array


class DualPoint(NamedTuple):
    """The dual objective at one matrix of multipliers, with the primal point that they give."""

    matrix: Array  # the multipliers U
    value: float  # minus the dual bound
    gradient: Array
    factor: Array  # of the primal matrix that U gives
    exact: float  # the primal objective there


class SparsePrecision:
    """The objective ``tr(P A) - log det(P A) - d + sparsity * Σ |A_ij|``, summed over i ≠ j.

    P is positive definite. The dual maximises ``log det(P + U) - log det P`` over U with a zero
    diagonal and no entry above ``sparsity`` in size, and then A = (P + U)⁻¹.
    """

    def __init__(self, costs: Array, sparsity: float) -> None:
        self._costs, self._limits = costs, sparsity * (1 - np.eye(len(costs)))
        self._log_det = float(np.linalg.slogdet(costs)[1])

    def _primal(self, matrix: Array) -> tuple[float, Array]:
        if (upper := cholesky(matrix)) is None:
            return np.inf, matrix
        divergence = np.vdot(self._costs, matrix) - log_det(upper)
        value = divergence - self._log_det - len(matrix) + np.vdot(self._limits, np.abs(matrix))
        return float(value) if value > 1e-11 * len(matrix) else 0.0, upper

    def proximal_point(self, matrix: Array, step: float) -> DualPoint:
        multipliers = np.clip(matrix, -self._limits, self._limits)
        if (upper := cholesky(self._costs + multipliers)) is None:
            return DualPoint(multipliers, np.inf, matrix, matrix, np.inf)
        inverse, bound = cholesky_inverse(upper), log_det(upper) - self._log_det
        # The optimum is zero wherever a multiplier is slack.
        zeroed = np.where(np.abs(multipliers) < self._limits, 0, inverse)
        exact, factor = min(self._primal(zeroed), self._primal(inverse), key=lambda both: both[0])
        return DualPoint(multipliers, -bound, -inverse * (self._limits > 0), factor, exact)

    def dual_bound(self, point: DualPoint) -> float:
        return -point.value
