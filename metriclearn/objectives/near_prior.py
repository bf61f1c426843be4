"""A smooth loss plus the log-det divergence from a prior, with its dual bound."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from metriclearn._linalg import cholesky, cholesky_inverse
from metriclearn._typing import Array

# Given L, returns the value and its gradient by M = LᵀL.
Loss = Callable[[Array], tuple[float, Array]]


class LossPoint(NamedTuple):
    factor: Array
    value: float
    loss: float
    gradient: Array

    @property
    def exact(self) -> float:
        return self.value


class NearPrior:
    """``loss(M) + alpha * (tr(L P Lᵀ) - log det(L P Lᵀ) - rank)``, for M = LᵀL.

    P, the inverse of the prior matrix, is the diagonal ``precision``.
    """

    def __init__(self, loss: Loss, alpha: float, precision: Array) -> None:
        self._loss, self._alpha, self._precision = loss, alpha, precision

    def evaluate(self, factor: Array) -> LossPoint:
        divergence = 0.0
        if self._alpha:
            relative = (factor * self._precision) @ factor.T
            if (upper := cholesky(relative)) is None:
                return LossPoint(factor, np.inf, np.inf, np.empty(0))
            divergence = np.trace(relative) - 2 * np.log(np.diag(upper)).sum() - len(factor)
            # At the prior itself the terms cancel, and leave only rounding error.
            divergence = divergence if divergence > 1e-13 * len(factor) else 0.0
        loss, gradient = self._loss(factor)
        return LossPoint(factor, loss + self._alpha * divergence, loss, gradient)

    def factor_gradient(self, point: LossPoint) -> Array:
        gradient = point.factor @ point.gradient
        if self._alpha:
            weighted = point.factor * self._precision
            upper = cholesky(weighted @ point.factor.T)
            assert upper is not None  # optimisers accept only finite values
            gradient += self._alpha * (weighted - cholesky_inverse(upper) @ weighted)
        return 2 * gradient

    def floor(self, point: LossPoint) -> float:
        """The optimum with the loss replaced by its tangent. A convex loss makes it a bound."""
        upper = cholesky(np.diag(self._precision) + point.gradient / self._alpha)
        if upper is None:
            return 0.0
        log_det = 2 * np.log(np.diag(upper)).sum() - np.log(self._precision).sum()
        offset = point.loss - np.vdot(point.factor @ point.gradient, point.factor)
        return float(offset + self._alpha * log_det)
