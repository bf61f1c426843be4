"""The directions that matter most among very many features, found by thin products alone."""

from collections.abc import Callable

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, cg

from metriclearn._linalg import column_moments, fix_signs, principal_axes
from metriclearn._typing import Array, Samples
from metriclearn.constraints import ClassRanges
from metriclearn.distances import PairList, WideRows
from metriclearn.linear._fit_context import FitContext
from metriclearn.linear._working_basis import MOST_DIMENSIONS, needs_low_rank

# The default rank falls below the usual one to keep a map within so many numbers.
USUAL_RANK, LEAST_RANK, USUAL_ENTRIES = 128, 16, 2**25
# More classes than this are regressed on as many random codes.
MOST_CODES = 256

# Multiplies a map by a scatter matrix.
Product = Callable[[Array], Array]


def default_rank(X: Samples) -> int:
    """Return the rows of ``components_`` for a learner that has a low-rank form."""
    n_rows, n_features = X.shape
    if n_features <= MOST_DIMENSIONS:
        return n_features
    return _low_rank(X) if needs_low_rank(X) else n_rows


def _low_rank(X: Samples) -> int:
    n_rows, n_features = X.shape
    n_used = len(np.unique(X.indices)) if sparse.issparse(X) else n_features
    by_memory = USUAL_ENTRIES // max(n_used, n_features // 8)
    return min(max(by_memory, LEAST_RANK), USUAL_RANK, n_rows - 1)


def _outputs(rows: WideRows, factor: Array) -> Array:
    outputs = rows.project(factor)[:, : len(factor)]
    return outputs - outputs.mean(axis=0)


def by_variance(rows: WideRows, factor: Array) -> Array:
    """Rotate a map so that its outputs are uncorrelated, and fall in variance."""
    outputs = _outputs(rows, factor).astype(np.float64)
    return principal_axes(outputs.T @ outputs)[1].T.astype(np.float32) @ factor


def components_of(rows: WideRows, factor: Array, n_components: int) -> Array:
    return rows.to_features(fix_signs(by_variance(rows, factor)), n_components)


def _whitened(factor: Array, product: Array) -> Array:
    """Combine a map's rows so that they are orthonormal under the matrix that gave ``product``."""
    values, axes = principal_axes((factor @ product.T).astype(np.float64))
    roots = np.sqrt(np.maximum(values, 1e-6 * values[0] or 1.0))
    return (axes / roots).T.astype(np.float32) @ factor


def _solved(product: Product, diagonal: Array, right: Array) -> Array:
    """Divide by a positive definite matrix, roughly, with conjugate gradients."""

    def operator(function: Product) -> LinearOperator:
        def on_flat(flat: Array) -> Array:
            return function(flat.reshape(right.shape)).ravel()

        return LinearOperator((right.size, right.size), on_flat, dtype=np.float32)

    jacobi = operator(lambda factor: factor / diagonal)
    flat, _ = cg(operator(product), right.ravel(), rtol=1e-2, maxiter=25, M=jacobi)
    return flat.reshape(right.shape)


class Directions:
    """Maps whose outputs vary much overall, and little among rows that are alike."""

    def __init__(self, rows: WideRows) -> None:
        self._rows, self._generator = rows, np.random.default_rng(0)
        variances = column_moments(rows.values)[1].astype(np.float32)
        # The mean squared distance of a row from the centre, which also serves as the ridge.
        self.size = float(variances.sum()) or 1.0
        self._diagonal = rows.n_rows * variances + self.size

    def _random(self, n_rows: int) -> Array:
        return self._generator.standard_normal((n_rows, self._rows.n_dims), np.float32)

    def _times_total(self, factor: Array) -> Array:
        return self._rows.weighted_sums(_outputs(self._rows, factor))

    def independent(self, factor: Array, rank: int) -> Array:
        """Fill a map up to this rank with faint random rows, and disturb the others as faintly."""
        noise = self._random(rank)
        size = np.linalg.norm(factor) / np.sqrt(rank) or self.size**-0.5
        noise *= 0.01 * size / np.sqrt(self._rows.n_dims)
        noise[: len(factor)] += factor[:rank]
        return noise

    def _unit_rows(self, factor: Array) -> Array:
        lengths = np.linalg.norm(factor, axis=1, keepdims=True)
        return factor / (np.where(lengths > 0, lengths, 1) * self.size**0.5)

    def _principal(self, rank: int) -> Array:
        factor = self._random(rank)
        for _ in range(4):
            factor = self._times_total(factor)
            factor /= np.abs(factor).max() or 1.0
            factor = _whitened(factor, factor)
        return self._unit_rows(by_variance(self._rows, factor))

    def for_classes(self, classes: ClassRanges, rank: int) -> Array:
        """Return the ridge regression on the classes, followed by the principal components."""
        n_classes = len(classes.sizes)
        codes = np.eye(min(n_classes, MOST_CODES))
        if n_classes > MOST_CODES:
            codes = self._generator.standard_normal((n_classes, MOST_CODES)) / MOST_CODES**0.5
        outputs = np.repeat(codes.astype(np.float32), classes.sizes, axis=0)
        regression = _solved(
            lambda factor: self._times_total(factor) + self.size * factor,
            self._diagonal,
            self._rows.weighted_sums(outputs - outputs.mean(axis=0)),
        )
        factor = by_variance(self._rows, regression)[: min(rank, n_classes - 1)]
        if len(factor) < rank:
            factor = np.vstack([factor, self._principal(rank - len(factor))])
        return self.independent(factor, rank)

    def for_pairs(self, similar: Array, weights: Array, rank: int) -> Array:
        """Return the leading eigenvectors of the total scatter over that of the similar pairs."""
        order = np.argsort(similar[:, 0], kind="stable")
        pairs = PairList.from_sorted(similar[order], self._rows.n_rows)
        # However many the pairs are, they are worth no more than all rows.
        weights = weights[order] * min(0.5, 0.5 * self._rows.n_rows / weights.sum())

        def times_within(factor: Array) -> Array:
            points = self._rows.project(factor)
            pairs.add_forces(points, weights, forces := np.zeros_like(points))
            return self._rows.weighted_sums(forces[:, : len(factor)]) + self.size * factor

        factor = self._principal(min(max(rank, LEAST_RANK), self._rows.n_dims))
        share = float(2 * weights.sum() / self._rows.n_rows)
        diagonal = share * self._diagonal + self.size
        for _ in range(3):
            factor = _solved(times_within, diagonal, self._unit_rows(self._times_total(factor)))
            factor = by_variance(self._rows, _whitened(factor, times_within(factor)))
        return self.independent(self._unit_rows(factor[:rank]), rank)


def in_subspace(
    context: FitContext, known: ClassRanges | tuple[Array, Array], n_components: int
) -> FitContext:
    """Confine a fit to the directions that suit these classes, or these weighted similar pairs."""
    rows = WideRows(context.X, context.scales, context.workers)
    rank = min(max(n_components, _low_rank(context.X)), rows.n_rows - 1, rows.n_dims)
    if isinstance(known, ClassRanges):
        factor = Directions(rows).for_classes(known, rank)
    else:
        factor = Directions(rows).for_pairs(*known, rank)
    return context._replace(subspace=np.linalg.qr(factor.T.astype(np.float64))[0].T)
