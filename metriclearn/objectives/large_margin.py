"""The LMNN objective, with its dual bound."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from metriclearn._linalg import cholesky, cholesky_inverse
from metriclearn._typing import Array
from metriclearn.objectives.hinge import Hinge, ListedHinge
from metriclearn.objectives.log_det import barrier_prox, best_scale


@dataclass
class MarginPoint:
    """The objective at one factor L, over the working set."""

    factor: Array
    value: float  # with the hinge rounded
    exact: float
    gradient: Array  # by M = LᵀL, of everything but the log-det term
    gain: float  # the margin times the sum of the multipliers
    rounding_gap: float  # the part of the duality gap that only a narrower rounding can close

    @property
    def relative_rounding(self) -> float:
        return self.rounding_gap / self.exact if self.exact > 0 else 0.0

    @cached_property
    def matrix(self) -> Array:
        return self.factor.T @ self.factor


class LargeMargin:
    """``tr(M) + push * hinge(M) - alpha * (log det(L P Lᵀ) + rank)``, for M = LᵀL.

    Whitening has made one trace of the pull term and of the prior's own trace. P, the inverse of
    the prior matrix, is the diagonal ``precision``.
    """

    def __init__(self, hinge: Hinge, push: float, alpha: float, precision: Array) -> None:
        self.hinge, self.push, self.alpha, self.precision = hinge, push, alpha, precision
        self.step_push = push  # stands in for push in the function that optimisers minimise
        self.width = 0.2 * hinge.margin
        self.dtype: type = np.float32

    def _penalty(self, factor: Array) -> float:
        if self.alpha == 0:
            return 0.0
        upper = cholesky((factor * self.precision) @ factor.T)
        if upper is None:
            return np.inf
        return -self.alpha * (2 * float(np.log(np.diag(upper)).sum()) + len(factor))

    def _with_hinge(self, factor: Array, hinge: float) -> float:
        trace = float(np.vdot(factor, factor))
        value = trace + self.push * hinge + self._penalty(factor)
        # At the prior itself, the trace and the penalty cancel and leave only rounding error.
        return value if value > 1e-12 * trace else 0.0

    def _learn_from(self, total: float) -> float:
        """Soften the hinge where classes are so far apart that the pull is next to nothing.

        Without a prior, the optimal multipliers sum to the optimum over the margin. Any push above
        that has the same optimum, and a needlessly large one only makes the problem stiff.
        """
        if self.alpha == 0:
            enough = 4 * total / (self.hinge.margin * self.hinge.least_weight)
            self.step_push = min(self.step_push, enough or np.inf)
        return total

    def total(self, factor: Array) -> float:
        """The exact objective, over every triplet."""
        return self._learn_from(self._with_hinge(factor, self.hinge.total(factor)))

    def renew(self, factor: Array, keep: bool) -> float | None:
        """Choose the working set at this factor, and return :meth:`total` if it came free."""
        hinge = self.hinge.renew(factor, self.width, keep)
        return None if hinge is None else self._learn_from(self._with_hinge(factor, hinge))

    def near_triplets(self, factor: Array) -> tuple[Array, Array]:
        """Triplets that are violated or nearly so, the worst first, and their weights."""
        triplets, weights, excess = self.hinge.triplets(factor, 0.5 * self.hinge.margin)
        order = np.argsort(-excess, kind="stable")
        return triplets[order], weights[order]

    def best_multiple(self, factor: Array) -> Array:
        """Scale a start to about its lowest objective, which also keeps its impostors few."""
        hinge, trace = self.hinge.by_margin(factor), float(np.vdot(factor, factor))

        def estimate(scale: float) -> float:
            linear = trace + self.push * hinge(self.hinge.margin / scale)
            return scale * linear - self.alpha * len(factor) * np.log(scale)

        scale, lowest = 1.0, estimate(1.0)
        for ratio in (2, 1 / 2, 1.1, 1 / 1.1):
            while 1e-30 < scale < 1e30 and (lower := estimate(scale * ratio)) < lowest:
                scale, lowest = scale * ratio, lower
        # A sample with no impostor at all says nothing about the scale.
        return np.sqrt(scale) * factor if scale > 1e-30 else factor

    def evaluate(self, factor: Array, precise: bool = False) -> MarginPoint:
        sums = self.hinge.evaluate(factor, self.width, np.float64 if precise else self.dtype)
        base = self._with_hinge(factor, 0)
        gradient = self.step_push * sums.gradient
        gradient.flat[:: len(gradient) + 1] += 1
        gain = self.step_push * self.hinge.margin * sums.slopes
        linearised = gain + np.vdot(factor @ gradient, factor) - np.vdot(factor, factor)
        return MarginPoint(
            factor,
            base + self.step_push * sums.rounded,
            base + self.push * sums.exact,
            gradient,
            gain,
            float(self.push * sums.exact - linearised),
        )

    def factor_gradient(self, point: MarginPoint) -> Array:
        """The gradient of ``point.value`` by L."""
        gradient = point.factor @ point.gradient
        if self.alpha:
            weighted = point.factor * self.precision
            upper = cholesky(weighted @ point.factor.T)
            assert upper is not None  # optimisers accept only finite values
            gradient -= self.alpha * cholesky_inverse(upper) @ weighted
        return 2 * gradient

    def proximal_point(self, matrix: Array, step: float) -> MarginPoint:
        """Evaluate at the projection onto the cone, softened by the log-det term."""
        values, vectors = np.linalg.eigh(matrix)
        return self.evaluate(np.sqrt(barrier_prox(values, step * self.alpha))[:, None] * vectors.T)

    def dual_bound(self, gain: float, gradient: Array) -> float:
        """A lower bound on the optimum, from any multipliers between 0 and ``push``.

        A hinge is at least its multiplier times its argument, so the objective is at least
        ``gain + <gradient, M> + penalty(M)``. Shrinking all multipliers by one factor keeps them
        valid and makes that expression's minimum finite.
        """
        slopes = np.linalg.eigvalsh(gradient) - 1
        scale = best_scale(slopes, self.alpha, linear=gain, most=1)
        if self.alpha == 0:
            return scale * gain
        log_ratios = np.log1p(scale * slopes) - np.log(self.alpha * self.precision)
        return scale * gain + self.alpha * float(log_ratios.sum())

    def bound_from(self, triplets: Array, multipliers: Array) -> float:
        """:meth:`dual_bound` for explicit multipliers."""
        points = self.hinge.points
        # At M = 0 every hinge has slope 1, so its weight is its multiplier.
        listed = ListedHinge(points, triplets, multipliers, self.hinge.margin)
        sums = listed.evaluate(np.zeros((1, points.n_dims)), self.hinge.margin, np.float64)
        return self.dual_bound(
            self.hinge.margin * sums.slopes, np.eye(points.n_dims) + sums.gradient
        )

    def floor(self, point: MarginPoint, within: float = np.inf) -> float:
        """The dual bound at this point, or 0 if it is plainly further than ``within`` below it.

        Where L has too few rows, no bound exists, and this is only a first-order estimate of the
        local minimum.
        """
        if len(point.factor) < len(point.gradient):
            sensitivity = np.linalg.norm(self.factor_gradient(point)) * np.linalg.norm(point.factor)
            return point.exact - point.rounding_gap - float(sensitivity) / 2
        # Cholesky's test costs a tenth of the eigenvalues.
        if within < 1 and cholesky(point.gradient + 2 * within * np.eye(len(point.factor))) is None:
            return 0.0
        return self.dual_bound(point.gain, point.gradient)
