"""The LMNN objective, with its dual bound."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from metriclearn._linalg import cholesky, psd_factor
from metriclearn._typing import Array
from metriclearn.objectives.hinge import Hinge, HingeSums, ListedHinge
from metriclearn.objectives.penalties import LogDetPenalty


@dataclass
class MarginPoint:
    """The objective at one factor L, over the working set."""

    factor: Array
    value: float  # with the hinge Huber-smoothed
    exact: float
    gradient: Array  # of the smoothed loss, with respect to M = LᵀL
    offset: float  # the margin times the sum of the multipliers
    tangent: float  # the hinges' arguments times their multipliers
    smoothing_gap: float  # the part of the duality gap that only less smoothing can close

    @property
    def relative_smoothing_gap(self) -> float:
        return self.smoothing_gap / self.exact if self.exact > 0 else 0.0

    @cached_property
    def matrix(self) -> Array:
        return self.factor.T @ self.factor


@dataclass(frozen=True)
class LargeMargin:
    """The objective ``<diag(pull), M> + push * hinge(M) + penalty(M)``.

    Optimisers see an approximation, whose hinge is summed over a working set in ``dtype`` and
    Huber-smoothed over ``smoothing`` margins. Methods that refine it return a new objective.
    """

    hinge: Hinge
    push: float
    penalty: LogDetPenalty
    smoothing: float = 0.2
    dtype: type = np.float32
    lowest_known: float = np.inf
    is_convex = True

    @cached_property
    def pull(self) -> Array:
        """Whitening has made the pull and the penalty's linear term add up to a trace."""
        return 1 - self.penalty.alpha * self.penalty.precision

    def largest_multiplier(self, lowest: float) -> float:
        """Return a hinge weight that has the optimum of ``push``, given a value that was reached.

        Without a prior, the optimal multipliers sum to the optimum over the margin. A larger
        weight than that only makes the problem stiff, as it would for classes that lie far apart.
        """
        if self.penalty.alpha or lowest == 0:
            return self.push
        return min(self.push, 4 * lowest / (self.hinge.margin * self.hinge.least_weight))

    def _value(self, factor: Array, hinge: float) -> float:
        pull = float(np.vdot(factor * self.pull, factor))
        value = pull + self.push * hinge + self.penalty.value(factor)
        # Where no target differs from its row, the pull is only rounding error.
        return value if value > 1e-12 * np.vdot(factor, factor) else 0.0

    def total(self, factor: Array) -> float:
        """Return the exact objective, over every triplet."""
        return self._value(factor, self.hinge.total(factor))

    def refined(self, smoothing: float, dtype: type) -> Self:
        return replace(self, smoothing=smoothing, dtype=dtype)

    def renewed(self, factor: Array, keep: bool) -> tuple[Self, float | None]:
        """Choose the working set at this factor, and also return :meth:`total` if it came free."""
        hinge = copy.copy(self.hinge)
        hinge_sum = hinge.renew(factor, self._width, keep)
        total = None if hinge_sum is None else self._value(factor, hinge_sum)
        lowest = min(self.lowest_known, total or np.inf)
        return replace(self, hinge=hinge, lowest_known=lowest), total

    def near_triplets(self, factor: Array) -> tuple[Array, Array]:
        """Return the triplets that are violated or nearly so, worst first, and their weights."""
        triplets, weights, excess = self.hinge.triplets(factor, 0.5 * self.hinge.margin)
        order = np.argsort(-excess, kind="stable")
        return triplets[order], weights[order]

    def best_multiple(self, factor: Array) -> Array:
        """Scale a start to about its lowest objective, which also keeps its impostors few."""
        hinge, trace = self.hinge.by_margin(factor), float(np.vdot(factor, factor))

        def estimate(scale: float) -> float:
            linear = trace + self.push * hinge(self.hinge.margin / scale)
            return scale * linear - self.penalty.alpha * len(factor) * np.log(scale)

        scale, lowest = 1.0, estimate(1.0)
        for ratio in (2, 1 / 2, 1.1, 1 / 1.1):
            while 1e-30 < scale < 1e30 and (lower := estimate(scale * ratio)) < lowest:
                scale, lowest = scale * ratio, lower
        # A sample with no impostor at all says nothing about the scale.
        return np.sqrt(scale) * factor if scale > 1e-30 else factor

    @property
    def _width(self) -> float:
        return self.smoothing * self.hinge.margin

    def _point(
        self, factor: Array, sums: HingeSums, gradient: Array | float, base: float | None = None
    ) -> MarginPoint:
        """Add the hinge to the other terms, which have this gradient and the value ``base``."""
        base = self._value(factor, 0) if base is None else base
        weight = self.largest_multiplier(self.lowest_known)
        return MarginPoint(
            factor,
            value=base + weight * sums.smoothed,
            exact=base + self.push * sums.exact,
            gradient=weight * sums.gradient + gradient,
            offset=weight * self.hinge.margin * sums.slopes,
            tangent=weight * sums.tangent,
            smoothing_gap=self.push * sums.exact - weight * sums.tangent,
        )

    def evaluate(self, factor: Array) -> MarginPoint:
        sums = self.hinge.evaluate(factor, self._width, self.dtype)
        return self._point(factor, sums, np.diag(self.pull))

    def whole(self, factor: Array) -> Array:
        """Return a factor of the matrix that this one stands for."""
        return factor

    def reviewed(self, factor: Array, enough: float) -> tuple["LargeMargin", Array, float]:
        """Return the objective and the factor to go on with, and a bound computed in float64.

        Neither changes if the bound is ``enough``.
        """
        point = self.refined(self.smoothing, np.float64).evaluate(factor)
        return self, factor, self.dual_bound(point)

    def factor_gradient(self, point: MarginPoint) -> Array:
        return 2 * point.factor @ point.gradient + self.penalty.factor_gradient(point.factor)

    def proximal_point(self, matrix: Array, step: float) -> MarginPoint:
        return self.evaluate(self.penalty.proximal_factor(matrix, step))

    def blend(self, points: Sequence[MarginPoint], least_bound: float) -> Array | None:
        """Return a factor whose multipliers should give this bound, if recent points suggest one.

        Without a prior the bound waits on the gradient's lowest eigenvalue, which swings from step
        to step. The gradient is nearly linear in M, so a blend of the steps cancels most of that.
        """
        last = points[-1]
        if self.penalty.alpha or len(points) < 3:
            return None
        gradients: Array = np.array([point.gradient for point in points], self.dtype)
        scaled = last.factor / np.linalg.norm(last.factor)
        residuals = (scaled.astype(self.dtype) @ gradients).reshape(len(points), -1)
        products = (residuals @ residuals.T).astype(np.float64)
        if not (np.isfinite(products).all() and least_bound > 0):
            return None
        shares = np.linalg.lstsq(products, np.ones(len(points)), rcond=1e-6)[0]
        if not shares.sum() > 0:
            return None
        shares /= shares.sum()
        room = shares @ [point.offset for point in points] / least_bound - 1
        gradient = np.tensordot(shares.astype(self.dtype), gradients, 1)
        if room <= 0 or cholesky(gradient + room * np.eye(len(gradient))) is None:
            return None
        return psd_factor(np.tensordot(shares, [point.matrix for point in points], 1))

    def bound_from(self, triplets: Array, multipliers: Array) -> float:
        """Return the dual bound of listed multipliers."""
        points, margin = self.hinge.points, self.hinge.margin
        # At M = 0 every hinge has slope 1, so its weight is its multiplier.
        listed = ListedHinge(points, triplets, multipliers, margin)
        sums = listed.evaluate(np.zeros((1, points.n_dims)), margin, np.float64)
        return self.penalty.scaled_minimum(self.pull, margin * sums.slopes, sums.gradient)

    def dual_bound(self, point: MarginPoint, within: float = np.inf) -> float:
        """Return a lower bound on the optimum, or 0 if the gap is plainly above ``within``.

        A hinge is at least its argument times any multiplier between 0 and ``push``, and the
        smoothed slopes are such multipliers. They stay valid when all shrink by one factor, which
        makes the Lagrangian's minimum finite.
        """
        slope = point.gradient - np.diag(self.pull)
        # Cholesky's test costs a tenth of the eigenvalues.
        if within < 1 and cholesky(slope + (1 + 2 * within) * np.eye(len(slope))) is None:
            return 0.0
        return self.penalty.scaled_minimum(self.pull, point.offset, slope)
