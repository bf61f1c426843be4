"""The sum of any smooth loss and any penalty, with its dual bound."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from metriclearn._typing import Array
from metriclearn.objectives.penalties import Penalty

# Given L, a loss returns its value and its gradient with respect to M = LᵀL.
Loss = Callable[[Array], tuple[float, Array]]


class PenalisedPoint(NamedTuple):
    """The objective at one factor, with the value and the gradient of its loss."""

    factor: Array
    value: float
    loss: float
    gradient: Array

    @property
    def exact(self) -> float:
        return self.value


class Penalised(NamedTuple):
    """The objective ``loss(M) + penalty(M)``."""

    loss: Loss
    penalty: Penalty

    def evaluate(self, factor: Array) -> PenalisedPoint:
        if (penalty := self.penalty.value(factor)) == np.inf:
            return PenalisedPoint(factor, np.inf, np.inf, np.empty(0))
        loss, gradient = self.loss(factor)
        return PenalisedPoint(factor, loss + penalty, loss, gradient)

    def factor_gradient(self, point: PenalisedPoint) -> Array:
        return 2 * point.factor @ point.gradient + self.penalty.factor_gradient(point.factor)

    def dual_bound(self, point: PenalisedPoint) -> float:
        """Return the optimum with the loss replaced by its tangent, a bound if it is convex."""
        offset = point.loss - float(np.vdot(point.factor @ point.gradient, point.factor))
        return offset + self.penalty.minimum(point.gradient)
