"""Penalties on the matrix, with their proximal steps and their parts of a dual bound."""

from typing import NamedTuple, Protocol

import numpy as np
from scipy.linalg import qr
from scipy.optimize import brentq

from metriclearn._linalg import cholesky, cholesky_inverse, log_det
from metriclearn._typing import Array


class Penalty(Protocol):
    """A convex function of M = LᵀL that is never negative."""

    def value(self, factor: Array) -> float:
        """Return the penalty at L, which is infinite outside its domain."""

    def factor_gradient(self, factor: Array) -> Array:
        """Return the gradient with respect to L."""

    def minimum(self, slope: Array) -> float:
        """Return the minimum of ``<slope, M> + penalty(M)``, which may be minus infinity."""


class LogDetPenalty(NamedTuple):
    """The log-det divergence ``alpha * (tr(L P Lᵀ) - log det(L P Lᵀ) - rank)`` from a prior.

    P, the inverse of the prior matrix, is diagonal and holds ``precision``.
    """

    alpha: float
    precision: Array

    def _upper(self, factor: Array) -> Array | None:
        """Return the Cholesky factor of L P Lᵀ, from L itself if that product has lost digits."""
        relative = (factor * self.precision) @ factor.T
        upper = cholesky(relative)
        if upper is None or (np.diag(upper) ** 2 > 1e-6 * np.diag(relative)).all():
            return upper
        upper = qr((factor * np.sqrt(self.precision, dtype=np.float64)).T, mode="economic")[1]
        return upper * np.sign(np.diag(upper))[:, None] if np.diag(upper).all() else None

    def value(self, factor: Array) -> float:
        if self.alpha == 0:
            return 0.0
        if (upper := self._upper(factor)) is None:
            return np.inf
        divergence = float(np.square(upper).sum()) - log_det(upper) - len(factor)
        # At the prior itself the terms cancel, and leave only rounding error.
        return self.alpha * divergence if divergence > 1e-13 * len(factor) else 0.0

    def factor_gradient(self, factor: Array) -> Array:
        if self.alpha == 0:
            return np.zeros_like(factor)
        upper = self._upper(factor)
        assert upper is not None  # optimisers accept only finite values
        mixture = 2 * self.alpha * (np.eye(len(upper)) - cholesky_inverse(upper))
        return mixture.astype(factor.dtype, copy=False) @ (factor * self.precision)

    def minimum(self, slope: Array) -> float:
        if (upper := cholesky(np.diag(self.precision) + slope / self.alpha)) is None:
            return -np.inf
        return self.alpha * (log_det(upper) - float(np.log(self.precision).sum()))

    def scaled_minimum(self, fixed: Array, offset: float, slope: Array) -> float:
        """Return the largest ``s * offset + minimum(diag(fixed) + s * slope)`` for s in [0, 1]."""
        costs = fixed + self.alpha * self.precision
        slopes = np.linalg.eigvalsh(slope / np.sqrt(np.outer(costs, costs)))
        scale = best_scale(slopes, self.alpha, linear=offset, most=1)
        if self.alpha == 0:
            return scale * offset
        log_ratios = np.log1p(scale * slopes) + np.log(costs / (self.alpha * self.precision))
        return scale * offset + self.alpha * float(log_ratios.sum())

    def proximal_factor(self, matrix: Array, step: float) -> Array:
        """Return a factor of the M ⪰ 0 that minimises ``‖M - matrix‖² / 2 + step * penalty``."""
        values, vectors = np.linalg.eigh(matrix - np.diag(step * self.alpha * self.precision))
        return np.sqrt(barrier_prox(values, step * self.alpha))[:, None] * vectors.T


def barrier_prox(values: Array, strength: float) -> Array:
    """Return, for each v, the x >= 0 that minimises ``(x - v)² / 2 - strength * log(x)``."""
    if strength == 0:
        return np.maximum(values, 0)
    larger_root = (np.abs(values) + np.sqrt(values**2 + 4 * strength)) / 2
    return np.where(values > 0, larger_root, strength / larger_root)


def barrier_prox_on_simplex(values: Array, strength: float) -> Array:
    """Apply :func:`barrier_prox` under the constraint that the results sum to 1."""
    values = values - values.max()
    falling = np.sort(values)[::-1]
    shift = np.max((np.cumsum(falling) - 1) / np.arange(1, len(values) + 1))
    for _ in range(200 if strength else 0):
        # The sum is convex in the shift and starts above 1, so Newton's steps never overshoot.
        result = barrier_prox(values - shift, strength)
        if result.sum() < 1 + 1e-13:
            break
        shift += (result.sum() - 1) / np.sum(result**2 / (result**2 + strength))
    result = barrier_prox(values - shift, strength)
    return result / result.sum()


def best_scale(
    slopes: Array,
    barrier: float,
    *,
    linear: float = 0,
    logarithmic: float = 0,
    most: float = np.inf,
) -> float:
    """Maximise ``linear * s + logarithmic * log(s) + barrier * sum(log(1 + s * slopes))``.

    The result lies in [0, most] and keeps every ``1 + s * slope`` from being negative.
    """
    edge = -1 / slopes.min() if slopes.min() < 0 else np.inf
    if barrier == 0:
        return float(min(most, edge))

    def derivative(s: float) -> float:
        return float(linear + logarithmic / s + barrier * np.sum(slopes / (1 + s * slopes)))

    high = min(most, edge * (1 - 1e-14))
    low = 1e-30 * high
    if derivative(high) >= 0:
        return float(high)
    if derivative(low) <= 0:
        return float(low)
    return float(brentq(derivative, low, high, xtol=low, rtol=1e-15, disp=False))
