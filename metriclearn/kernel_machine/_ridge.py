"""Kernel ridge regression on embeddings, and its loss with each row or group left out.

Matrices take the precision of the embeddings, which is float32 in a fit.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from metriclearn._kernels.triangular import cholesky_factor, inverse_factor
from metriclearn._linalg import squared_norms
from metriclearn._typing import Array

# Residuals count to this power, so that a few wild targets do not decide the metric.
RESIDUAL_POWER = 1.5
TINY = 1e-12


class Targets(NamedTuple):
    """What is to be predicted for each row, and the rows' weights, whose mean is 1.

    ``values`` holds standardised numbers, or the one-hot classes of each output side by side.
    ``n_classes`` has the number of classes of each output, and is None for numbers. ``groups``
    gives rows that depend on each other the same number, and they are always left out together.
    """

    values: Array
    weights: Array
    n_classes: Array | None
    groups: Array | None = None

    def take(self, rows: Array) -> Self:
        groups = None if self.groups is None else self.groups[rows]
        return self._replace(values=self.values[rows], weights=self.weights[rows], groups=groups)

    def units(self) -> Array:
        """Number the groups from 0, or the rows if there are no groups."""
        if self.groups is None:
            return np.arange(len(self.values))
        return np.unique(self.groups, return_inverse=True)[1]


@dataclass(frozen=True)
class Kernel:
    """The similarity exp(-(distance / bandwidth) ** exponent), and the ridge of its machine.

    Training rows of one group are more alike by ``group_variance``. That term takes up what belongs
    to the group alone, and is 0 for a query.
    """

    bandwidth: float
    exponent: float
    ridge: float
    group_variance: float = 0.0

    def __call__(self, first: Array, second: Array) -> Array:
        table = squared_distances(first, second)
        np.log(table, out=table)
        table -= 2 * float(np.log(self.bandwidth))
        table *= self.exponent / 2
        np.exp(table, out=table)
        return _decay(table, out=table)

    def gram(self, points: Array, targets: Targets) -> Array:
        """Return the points' similarities, with the ridge and the groups' term."""
        return self.add_noise(self(points, points), targets)

    def add_noise(self, table: Array, targets: Targets) -> Array:
        np.fill_diagonal(table, 1 + self.ridge / targets.weights)
        if self.group_variance and targets.groups is not None:
            np.add(table, self.group_variance, out=table, where=_same_group(targets.groups))
        return table


def _same_group(groups: Array) -> Array:
    return groups[:, None] == groups


class GroupBlocks:
    """The diagonal blocks of an inverse kernel matrix, one for each group of rows.

    Solving them against the coefficients gives each row's residual with its group left out.
    """

    def __init__(self, inverse: Array, units: Array) -> None:
        self._diagonal = np.maximum(np.diag(inverse)[:, None], TINY)
        sizes, self._blocks = np.bincount(units)[units], []
        # Groups of one size are solved as a stack.
        for size in np.unique(sizes[sizes > 1]):
            members = np.flatnonzero(sizes == size)
            rows = members[np.argsort(units[members], kind="stable")].reshape(-1, size)
            blocks = inverse[rows[:, :, None], rows[:, None, :]].astype(np.float64)
            self._blocks.append((rows, blocks))

    def solve(self, values: Array) -> Array:
        solution = values / self._diagonal
        for rows, blocks in self._blocks:
            solution[rows] = np.linalg.solve(blocks, values[rows])
        return solution

    def outer_times(self, first: Array, second: Array, matrix: Array) -> Array:
        """Return M @ matrix, where M is the symmetric part of first @ second.T on the blocks."""
        product = (first * second).sum(axis=1)[:, None] * matrix
        for rows, _ in self._blocks:
            outer = first[rows] @ second[rows].mT
            product[rows] = (outer + outer.mT) / 2 @ matrix[rows]
        return product


def _decay(powers: Array, out: Array | None = None) -> Array:
    """Return exp(-powers), but never so small that products turn subnormal, which is slow."""
    table = np.minimum(powers, 25, out=out)
    return np.exp(np.negative(table, out=table), out=table)


def squared_distances(first: Array, second: Array) -> Array:
    """Return all squared distances, with TINY for those that are lost in rounding error."""
    centre = second.mean(axis=0)
    first, second = first - centre, second - centre
    shrink = 1 - 8 * np.finfo(first.dtype).eps
    table = first @ (-2 * second).T
    table += shrink * squared_norms(first)[:, None]
    table += shrink * squared_norms(second)
    return np.maximum(table, TINY, out=table)


def lower_factor(gram: Array) -> Array:
    """Return the lower Cholesky factor, raising the diagonal in place if rounding requires it."""
    for jitter in 10.0 ** np.arange(-4, 2):
        if (factor := cholesky_factor(gram)) is not None:
            return factor
        gram[np.diag_indices_from(gram)] += jitter
    raise ValueError("The kernel matrix is not finite. Check the embeddings for NaN or overflow.")


def log_softmax(scores: Array, n_classes: Array) -> Array:
    """Return log-probabilities, normalised over the classes of each output."""
    starts = np.cumsum(n_classes) - n_classes
    shifted = scores - np.maximum.reduceat(scores, starts, axis=1).repeat(n_classes, axis=1)
    totals = np.add.reduceat(np.exp(shifted), starts, axis=1)
    return shifted - np.log(totals).repeat(n_classes, axis=1)


class Slopes(NamedTuple):
    """A loss, and its derivatives by each argument of :meth:`BatchMachine.loss`."""

    value: float
    points: Array
    exponent: float
    ridge: float
    sharpness: float
    group_variance: float


class BatchMachine:
    """Kernel ridge regression of one batch, with a free intercept.

    The points are in units of the kernel's bandwidth.
    """

    def __init__(self, points: Array, targets: Targets, kernel: Kernel) -> None:
        self._points, self._targets, self._exponent = points, targets, kernel.exponent
        self._squares = squared_distances(points, points)
        self._logs = np.log(self._squares)
        self._powers = self._logs * (kernel.exponent / 2)
        self._gram = _decay(np.exp(self._powers, out=self._powers))
        noisy = kernel.add_noise(self._gram.copy(), targets)
        root = inverse_factor(lower_factor(noisy))
        self._inverse = root.T @ root
        sums = self._inverse.sum(axis=1)
        # This projection of the inverse fits the intercept.
        self._inverse -= np.dot(sums[:, None], sums[None] / sums.sum(), out=noisy)
        self._centred = targets.values - targets.values.mean(axis=0)
        self._coefficients = self._inverse @ self._centred

    def _pulls(self) -> Array:
        """Return the factor by which pᵢ - pⱼ gives the gradient of the kernel k(pᵢ, pⱼ) at pᵢ."""
        pulls = self._gram * self._powers
        pulls /= self._squares
        pulls *= -self._exponent
        pulls[self._squares <= TINY] = 0
        np.fill_diagonal(pulls, 0)
        return pulls

    def gradients(self, most_outputs: int = 8) -> Array:
        """Stack the predictor's gradients at the points, without each point's own term.

        Many outputs are replaced by their leading principal components.
        """
        coefficients, pulls = self._coefficients, self._pulls()
        if coefficients.shape[1] > most_outputs:
            axes = np.linalg.svd(self._centred, full_matrices=False)[2]
            coefficients = coefficients @ axes[:most_outputs].T
        return np.vstack([self._summed_differences(pulls * column) for column in coefficients.T])

    def _summed_differences(self, factors: Array) -> Array:
        return factors.sum(axis=1)[:, None] * self._points - factors @ self._points

    def _error(self, residuals: Array, sharpness: float) -> tuple[float, Array, float]:
        """Return the loss of the predictions, and its slopes by the residuals and the sharpness."""
        values, weights, n_classes, _ = self._targets
        shares = weights[:, None] / weights.sum()
        if n_classes is None:
            sizes = shares * np.abs(residuals) ** (RESIDUAL_POWER - 1)
            totals = (sizes * np.abs(residuals)).sum(axis=0) + 1e-8
            slopes = sizes * np.sign(residuals) / (totals * len(totals))
            return float(np.log(totals).mean() / RESIDUAL_POWER), slopes, 0.0
        scores, shares = values - residuals, shares / len(n_classes)
        logs = log_softmax(sharpness * scores, n_classes)
        misses = shares * (np.exp(logs) - values)
        return -float((shares * values * logs).sum()), -sharpness * misses, np.vdot(misses, scores)

    def loss(self, sharpness: float) -> Slopes:
        """Return the error with each row left out, and its group with it.

        For classes the error is the cross-entropy of softmax(sharpness × prediction), and for
        numbers the logarithm of the residuals' norm.
        """
        inverse, coefficients = self._inverse, self._coefficients
        units = self._targets.units()
        if not units.any():  # nothing would be left to predict from
            units = np.arange(len(units))
        blocks = GroupBlocks(inverse, units)
        residuals = blocks.solve(coefficients)
        value, by_residual, by_sharpness = self._error(residuals, sharpness)
        by_residual = blocks.solve(by_residual)
        by_gram = inverse @ blocks.outer_times(by_residual, residuals, inverse)
        half = inverse @ by_residual / 2
        by_gram -= np.hstack([half, coefficients]) @ np.hstack([coefficients, half]).T
        by_ridge = np.diag(by_gram) @ (1 / self._targets.weights)
        groups = self._targets.groups
        by_group_variance = 0 if groups is None else by_gram[_same_group(groups)].sum()
        by_gram *= self._pulls()
        by_exponent = np.vdot(by_gram, self._squares * self._logs) / (2 * self._exponent)
        by_points = 2 * self._summed_differences(by_gram)
        by_kernel = by_exponent, by_ridge, by_sharpness, by_group_variance
        return Slopes(value, by_points, *map(float, by_kernel))
