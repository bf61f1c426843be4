"""The LMNN objective of a factor with few rows, whose cost follows their number."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from scipy.linalg import cho_solve
from scipy.linalg.lapack import dtpqrt

from metriclearn._linalg import cholesky, cholesky_inverse, log_det, principal_axes, psd_factor
from metriclearn._typing import Array
from metriclearn.objectives.impostor_hinge import ImpostorHinge
from metriclearn.objectives.large_margin import LargeMargin, MarginPoint
from metriclearn.objectives.penalties import best_scale

# A factor grows from this many rows, where the dimensions are enough for that to save time.
FIRST_RANK, FEWEST_DIMENSIONS = 64, 160
# With a prior, a direction whose gradient is below this is the factor's, and not only the bulk's.
BULK_FLOOR = 0.4
# After this many reviews, or with over half of the rows, a full factor takes over.
MOST_REVIEWS = 10


@dataclass(frozen=True)
class ThinMargin(LargeMargin):
    """LMNN with a limit on the rank. A point's ``gradient`` is L times that with respect to M."""

    is_convex = False

    def evaluate(self, factor: Array) -> MarginPoint:
        sums = self.hinge.evaluate_thin(factor, self._width, self.dtype)
        return self._point(factor, sums, factor * self.pull)

    def factor_gradient(self, point: MarginPoint) -> Array:
        return 2 * point.gradient + self.penalty.factor_gradient(point.factor)

    def blend(self, points: Sequence[MarginPoint], least_bound: float) -> None:
        return None

    def dual_bound(self, point: MarginPoint, within: float = np.inf) -> float:
        """Return a first-order estimate of the local minimum, since no bound exists."""
        sensitivity = np.linalg.norm(self.factor_gradient(point)) * np.linalg.norm(point.factor)
        return point.exact - point.smoothing_gap - float(sensitivity) / 2


class Bulk(NamedTuple):
    """A positive definite matrix, with its Cholesky factor and its inverse."""

    matrix: Array
    factor: Array
    inverse: Array

    @classmethod
    def of(cls, matrix: Array) -> Self:
        upper = cholesky(matrix)
        assert upper is not None
        return cls(matrix, upper, cholesky_inverse(upper))

    def beside(self, factor: Array) -> tuple[Array, Array]:
        """Return L B⁻¹, and the Cholesky factor of I + L B⁻¹ Lᵀ, for this matrix B."""
        relative = factor @ self.inverse
        upper = cholesky(np.eye(len(factor)) + relative @ factor.T)
        assert upper is not None
        return relative, upper


@dataclass(frozen=True)
class GrowingMargin(ThinMargin):
    """The convex problem, with M = LᵀL + B for a thin L (after Burer and Monteiro, 2003).

    Without a prior the optimum has a low rank, and B is 0. With one, the optimum is ``alpha``
    times the inverse of the gradient, which varies slowly in all but a few directions. So steps
    change only L. Between rounds, a review of the whole gradient proves a bound for the full
    problem, moves the *bulk* B, and gives L the directions that it lacks.
    """

    hinge: ImpostorHinge
    bulk: Bulk | None = None
    n_reviews: int = 0
    is_convex = True

    def with_bulk(self, matrix: Array, rank: int) -> Self:
        if not self.penalty.alpha:
            return self
        bulk = Bulk.of(matrix)
        return replace(self, hinge=self.hinge.with_fixed(bulk.factor, rank), bulk=bulk)

    def starting_at(self, start: Array) -> tuple[Self, Array]:
        """Split the matrix of any factor into a bulk and a thin factor."""
        alpha, (values, axes) = self.penalty.alpha, principal_axes(start.T @ start)
        n_large = np.count_nonzero(values > max(1.5 * alpha / BULK_FLOOR, 1e-5 * values[0]))
        rank = int(np.clip(n_large, FIRST_RANK, len(values) // 2))
        values = np.maximum(values, max(1e-2 * alpha, 1e-7 * values[0]))
        rest = np.minimum(values, values[rank]) * bool(alpha)
        rest[:rank] *= 0.9  # L-BFGS cannot revive a zero row
        factor = (axes * np.sqrt(values - rest))[:, :rank].T
        return self.with_bulk(axes * rest @ axes.T, rank), factor

    def whole(self, factor: Array) -> Array:
        if self.bulk is None:
            return factor
        # The R of both, stacked. A factor with spare rows would lose those of least variance.
        return dtpqrt(0, min(factor.shape[1], 32), self.bulk.factor, factor)[0]

    def _value(self, factor: Array, hinge: float, upper: Array | None = None) -> float:
        if self.bulk is None:
            return super()._value(factor, hinge)
        alpha, precision = self.penalty
        upper = self.bulk.beside(factor)[1] if upper is None else upper
        volume = log_det(upper) + log_det(self.bulk.factor)
        linear = np.vdot(factor, factor) + np.trace(self.bulk.matrix) + self.push * hinge
        return max(float(linear - alpha * (volume + np.log(precision).sum() + len(precision))), 0.0)

    def evaluate(self, factor: Array) -> MarginPoint:
        sums = self.hinge.evaluate_thin(factor, self._width, self.dtype)
        if self.bulk is None:
            return self._point(factor, sums, factor)
        relative, upper = self.bulk.beside(factor)
        barrier = self.penalty.alpha * cho_solve((upper, False), relative, check_finite=False)
        return self._point(factor, sums, factor - barrier, self._value(factor, 0, upper))

    def factor_gradient(self, point: MarginPoint) -> Array:
        return 2 * point.gradient

    def dual_bound(self, point: MarginPoint, within: float = np.inf) -> float:
        """Estimate what a review would prove, from the gradient in the directions that L has."""
        alpha, factor = self.penalty.alpha, point.factor
        sizes, axes = principal_axes(factor @ factor.T)
        if not (is_live := sizes > 1e-3 * max(sizes[0], alpha)).any():
            return point.exact - point.smoothing_gap
        sizes, to_unit = sizes[is_live], (axes[:, is_live] / np.sqrt(sizes[is_live])).T
        rows = to_unit @ point.gradient
        inside = rows @ factor.T @ to_unit.T
        # What couples these directions to the others lowers their eigenvalues, to second order.
        coupling = rows @ rows.T - inside @ inside.T
        slopes = np.linalg.eigvalsh(inside - 2 * coupling + np.diag(alpha / sizes - 1))
        tangent = point.tangent - np.diag(inside) @ sizes - alpha * len(sizes) + sizes.sum()
        scale = best_scale(slopes, alpha, linear=tangent, most=1)
        bound = point.exact - point.smoothing_gap - point.tangent - sizes.sum() + scale * tangent
        if alpha:
            bound += alpha * (1 + np.log((1 + scale * slopes) * sizes / alpha)).sum()
        return float(bound)

    def reviewed(self, factor: Array, enough: float) -> tuple[LargeMargin, Array, float]:
        point = self._point(factor, self.hinge.evaluate(factor, self._width, np.float64), 0.0)
        bound = self.penalty.scaled_minimum(self.pull, point.offset, point.gradient)
        if bound >= enough:
            return self, factor, bound
        slopes, axes = np.linalg.eigh(point.gradient + np.eye(len(point.gradient)))
        floor = BULK_FLOOR if self.bulk else 0.0
        factor = _completed(factor, axes[:, slopes < floor], floor - slopes[slopes < floor])
        if 2 * len(factor) > len(axes) or self.n_reviews >= MOST_REVIEWS:
            matrix = factor.T @ factor + (self.bulk.matrix if self.bulk else 0)
            matrix += 1e-4 * np.trace(matrix) / len(matrix) * np.eye(len(matrix))
            settings = self.push, self.penalty, self.smoothing, self.dtype, self.lowest_known
            return LargeMargin(self.hinge.with_fixed(None), *settings), psd_factor(matrix), bound
        following = replace(self, n_reviews=self.n_reviews + 1)
        if self.bulk:
            # The whole way to the bulk that this gradient asks for would overshoot.
            wanted = axes * np.sqrt(self.penalty.alpha / np.maximum(slopes, floor))
            following = following.with_bulk((self.bulk.matrix + wanted @ wanted.T) / 2, len(factor))
        return following, factor, bound


def _completed(factor: Array, wanted: Array, urges: Array) -> Array:
    """Give a factor those of the wanted directions that it lacks, in place of its dead rows."""
    sizes, axes = principal_axes(factor @ factor.T)
    n_live = np.count_nonzero(sizes > 1e-5 * sizes[0])
    live = axes[:, :n_live].T @ factor
    outside = wanted - live.T @ (live @ wanted / sizes[:n_live, None])
    shares, mixtures = principal_axes(outside.T @ outside)
    mixtures = mixtures[:, shares > 0.5][:, : len(factor)]
    if mixtures.size == 0:
        return factor
    lengths = np.sqrt(0.3 * sizes.mean() * np.minimum(urges @ mixtures**2, 1))
    return np.vstack([live, (outside @ mixtures * lengths).T])
