"""The MMC objective, with its dual bound."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from metriclearn._linalg import squared_norms
from metriclearn._threads import row_blocks
from metriclearn._typing import Array, Samples
from metriclearn.distances import PairList, Points, squared_differences
from metriclearn.objectives.penalties import barrier_prox_on_simplex, best_scale


class PairDifferences(Protocol):
    """The differences of listed pairs, with the operations on a full or a diagonal matrix."""

    n_dims: int

    def decompose(self, matrix: Array) -> tuple[Array, Array]: ...
    def compose(self, values: Array, vectors: Array) -> tuple[Array, Array]:
        """Return the matrix with these eigenvalues and eigenvectors, and its factor."""

    def measure(self, factor: Array) -> Array: ...
    def scatter(self, weights: Array) -> Array: ...


class _FullMatrix:
    def decompose(self, matrix: Array) -> tuple[Array, Array]:
        return np.linalg.eigh(matrix)

    def compose(self, values: Array, vectors: Array) -> tuple[Array, Array]:
        factor = (np.sqrt(values) * vectors).T[values > 0]
        return factor.T @ factor, factor


class IndexedDifferences(_FullMatrix):
    """Differences that are never formed, so time and memory follow the rows and not the pairs."""

    def __init__(self, points: Points, pairs: PairList) -> None:
        self._points, self._pairs, self.n_dims = points, pairs, points.n_dims

    def measure(self, factor: Array) -> Array:
        return self._points.measure(factor, self._pairs)

    def scatter(self, weights: Array) -> Array:
        return self._points.scatter_of(self._pairs, weights)


class StoredDifferences(_FullMatrix):
    """Differences that are stored as columns, which is faster while pairs are few."""

    def __init__(self, differences: Array) -> None:
        self.n_dims = len(differences)
        blocks = row_blocks(differences.shape[1], max(512, 2**15 // self.n_dims))
        self._blocks = [(block, differences[:, block].copy()) for block in blocks]

    def measure(self, factor: Array) -> Array:
        return np.concatenate([squared_norms((factor @ part).T) for _, part in self._blocks])

    def scatter(self, weights: Array) -> Array:
        total = np.zeros((self.n_dims, self.n_dims))
        for block, columns in self._blocks:
            total += (columns * weights[block]) @ columns.T
        return total


class DiagonalDifferences:
    """Differences under a diagonal matrix. Matrices and factors are vectors of their diagonals."""

    def __init__(self, X: Samples, scales: Array, pairs: Array) -> None:
        self._X, self._squared_scales, self._pairs, self.n_dims = X, scales**2, pairs, len(scales)

    def decompose(self, matrix: Array) -> tuple[Array, Array]:
        return matrix, np.empty(0)

    def compose(self, values: Array, vectors: Array) -> tuple[Array, Array]:
        return values, np.sqrt(values)

    def measure(self, factor: Array) -> Array:
        weights = factor**2 * self._squared_scales
        return np.concatenate(
            [rows @ weights for _, rows in squared_differences(self._X, self._pairs)]
        )

    def scatter(self, weights: Array) -> Array:
        blocks = squared_differences(self._X, self._pairs)
        return self._squared_scales * sum(rows.T @ weights[block] for block, rows in blocks)


@dataclass
class SeparationPoint:
    """The objective at one matrix of trace 1."""

    matrix: Array
    factor: Array
    value: float  # the logarithm of the objective
    gradient: Array  # of everything but the log-det term
    log_spread: float

    @property
    def exact(self) -> float:
        return float(np.exp(self.value))


def spread(squared_distances: Array, weights: Array, squared: bool) -> float:
    """Return the side of MMC's constraint that must reach 1, made proportional to the matrix."""
    if squared:
        return float(weights @ squared_distances)
    return float(weights @ np.sqrt(squared_distances)) ** 2


class Separation:
    """The objective ``1 / (spread(M) ** (1 - share) * det(M P) ** (share / d))`` at tr(M) = 1.

    Whitening has made MMC's cost a trace. P, the inverse of the prior matrix, is diagonal and holds
    ``precision``. The denominator is concave, and proportional to the scale of M.
    """

    def __init__(
        self,
        differences: PairDifferences,
        weights: Array,
        squared: bool,
        share: float,
        precision: Array,
    ) -> None:
        self._differences, self._weights, self._squared = differences, weights, squared
        self._share, self._barrier = share, share / differences.n_dims
        self._log_det_precision = float(np.log(precision).sum()) if share else 0.0

    def _evaluate(self, values: Array, vectors: Array) -> SeparationPoint:
        matrix, factor = self._differences.compose(values, vectors)
        distances = self._differences.measure(factor)
        if not distances.any():
            return SeparationPoint(matrix, factor, np.inf, np.zeros_like(matrix), -np.inf)
        if self._squared:
            slopes = self._weights / (self._weights @ distances)
        else:
            # The root has no slope at 0. By Cauchy-Schwarz, the bound holds for any positive roots.
            distances = np.maximum(distances, 1e-16 * distances.mean())
            roots = np.sqrt(distances)
            slopes = self._weights / (roots * (self._weights @ roots))
        log_spread = np.log(spread(distances, self._weights, self._squared))
        value = -(1 - self._share) * log_spread
        if self._share:
            value -= self._barrier * (np.log(values).sum() + self._log_det_precision)
        gradient = -(1 - self._share) * self._differences.scatter(slopes)
        return SeparationPoint(matrix, factor, float(value), gradient, float(log_spread))

    def proximal_point(self, matrix: Array, step: float) -> SeparationPoint:
        """Evaluate at the projection onto trace 1, softened by the log-det term."""
        values, vectors = self._differences.decompose(matrix)
        return self._evaluate(barrier_prox_on_simplex(values, step * self._barrier), vectors)

    def _relax(self, point: SeparationPoint) -> tuple[float, Array, Array]:
        """Solve the problem with the spread replaced by its tangent, which lies above it."""
        slopes, vectors = self._differences.decompose(point.gradient / (1 - self._share))
        scale = best_scale(slopes, self._barrier, logarithmic=1 - self._share)
        log_bound = (1 - self._share) * (np.log(scale / (1 - self._share)) - point.log_spread)
        if self._share == 0:
            values = (np.arange(len(slopes)) == slopes.argmin()).astype(float)
        else:
            values = self._barrier / (1 + scale * slopes)
            log_bound -= self._barrier * (np.log(values).sum() + self._log_det_precision)
        return float(np.exp(log_bound)), values / values.sum(), vectors

    def dual_bound(self, point: SeparationPoint) -> float:
        """Return a lower bound on the optimum."""
        return self._relax(point)[0]

    def tangent_optimum(self, point: SeparationPoint) -> SeparationPoint:
        """Return the optimum for the tangent, which is exact if ``squared``."""
        return self._evaluate(*self._relax(point)[1:])
