"""Coordinates in which the linear part of an objective is a trace."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from metriclearn._linalg import EPSILON, principal_axes, squared_norms
from metriclearn._threads import Workers
from metriclearn._typing import Array
from metriclearn.distances import Scatter, own_rows, search_neighbors
from metriclearn.linear._working_basis import WorkingBasis

# A direction counts as constant if its deviation is below this share of the largest. A bound may
# overlook only the factorisation's own error. A closed form also drops what a scaler's leaves.
LEAST_FOR_A_BOUND, LEAST_FOR_A_CLOSED_FORM = 32 * EPSILON, 1e-11


class Whitening(NamedTuple):
    """A change of basis that turns a scatter matrix into the identity."""

    basis: Array  # whitened points are working.rows @ basis
    inverse: Array  # a map of the working basis, times this, is a map of whitened points
    precision: Array  # the diagonal of the inverse prior matrix, whitened
    null_space: Array  # orthonormal columns with no scatter, along which stretching is free
    resolution: float  # rows that lie this close in the null space differ only by rounding
    row_error: float  # the relative rounding error of the whitened differences
    extent: float  # the mean square of the rows from which gradients are summed

    def rounding(self, total_slope: float) -> float:
        """Estimate how far rounding moves a gap, given the sum of the slopes of all the pairs."""
        return self.row_error + EPSILON * total_slope * self.extent


def _errors(working: WorkingBasis, basis: Array, weight: float) -> tuple[float, float]:
    """Return a whitening's ``row_error`` and ``extent``, given the scatter's total weight."""
    row_error = float(4 * np.sqrt(weight) * np.linalg.norm(basis.T * working.noise))
    if sparse.issparse(working.rows):  # their gradients are summed before they are whitened
        return row_error, float(np.linalg.norm(basis.T * working.sizes) ** 2)
    return row_error, float(np.trace(working.covariance_under(basis.T)))


def _exceeds_rounding(roots: Array, vectors: Array, noise: Array, least: float) -> Array:
    return roots > 4 * np.linalg.norm(vectors.T * noise, axis=1) + least * roots[0]


def whiten(
    working: WorkingBasis,
    scatter: Scatter,
    alpha: float = 0,
    prior_precision: float = 1,
    least: float = LEAST_FOR_A_BOUND,
) -> Whitening:
    """Turn ``scatter + alpha * prior_precision * I`` into the identity, on its range."""
    weight = float(scatter.weights.sum())
    if ridge := alpha * prior_precision:
        roots, vectors = scatter.axes(ridge=ridge)
        roots = np.sqrt(values := roots**2 + ridge)
        error, extent = _errors(working, basis := vectors / roots, weight)
        error += weight * working.omitted**2 / ridge
        precision = prior_precision / values
        return Whitening(basis, vectors * roots, precision, vectors[:, :0], 0.0, error, extent)

    # A unit diagonal keeps a feature that barely varies within classes out of the null space.
    units, noise = np.sqrt(np.diag(scatter.matrix).clip(min=0)), np.sqrt(weight) * working.noise
    units = np.where(units > 4 * noise, units, units.max() or 1.0)
    roots, vectors = scatter.axes(units)
    kept = _exceeds_rounding(roots, vectors, noise / units, least)
    basis = vectors[:, kept] / units[:, None] / roots[kept]
    inverse = vectors[:, kept] * units[:, None] * roots[kept]
    null_space = np.linalg.qr(vectors[:, ~kept] / units[:, None])[0]
    (error, extent), resolution = _errors(working, basis, weight), 0.0
    if not kept.all():
        errors = 4 * working.noise + least * roots[0] * units / np.sqrt(weight)
        # The null space leans slightly into the other directions, along which a row may lie far.
        probes = np.random.default_rng(0).standard_normal((kept.sum(), 4))
        reach = np.sqrt(weight) * np.abs(working.rows @ (basis @ probes)).max()
        resolution = float(np.linalg.norm(null_space.T * errors) * (4 + reach))
    if working.omitted or (not kept.all() and working.has_swamped_feature()):
        error = np.inf
    return Whitening(basis, inverse, np.zeros(kept.sum()), null_space, resolution, error, extent)


def principal_whitener(working: WorkingBasis, scatter: Scatter) -> Array:
    """Return columns that whiten a scatter, in falling order of variance, on its range."""
    roots, vectors = scatter.axes()
    noise = np.sqrt(scatter.weights.sum()) * working.noise
    kept = _exceeds_rounding(roots, vectors, noise, LEAST_FOR_A_CLOSED_FORM)
    return vectors[:, kept] / roots[kept]


def conditioning(working: WorkingBasis, least: float = LEAST_FOR_A_BOUND) -> Whitening | None:
    """Whiten the rows' covariance, or return None if products of the rows are accurate anyway."""
    whitening = whiten(working, working.total_scatter(), least=least)
    stretch = np.linalg.norm(whitening.basis, axis=0).max(initial=0) * working.sizes.max()
    return whitening if stretch > 1e4 else None


class ShrunkWhitener:
    """Whitens a within-class scatter, once it is blended with an identity of the same trace.

    The scatter must be summed from ``rows``, whose covariance is ``total``. Without shrinkage the
    result does not depend on the coordinates, so these are ones in which the sum is accurate.
    """

    def __init__(self, working: WorkingBasis, shrinkage: float, floors: Array) -> None:
        self._shrinkage, self._floors = shrinkage, floors if shrinkage else 0.0
        self._change = None if shrinkage else conditioning(working, LEAST_FOR_A_CLOSED_FORM)
        self.rows, self.total = working.rows, working.covariance
        if self._change is not None:
            self.rows = working.rows @ self._change.basis
            self.total = np.eye(self.rows.shape[1])

    def whiten(self, scatter: Array) -> Array:
        """Return the whitening columns. What varies only between classes gets a finite weight."""
        typical = (np.trace(scatter) or np.trace(self.total)) / len(scatter)
        floors = self._floors * np.trace(scatter) / np.trace(self.total) * np.eye(len(scatter))
        values, vectors = principal_axes((1 - self._shrinkage) * (scatter + floors))
        basis = vectors / np.sqrt(values.clip(min=0) + max(self._shrinkage, 1e-12) * typical)
        # Where nothing varies, that weight would only magnify rounding error.
        variances = np.einsum("ij,ij->j", self.total @ basis, basis) / squared_norms(basis.T)
        return basis if self._shrinkage else basis[:, variances > 1e-13 * variances.max()]

    def to_working(self, factor: Array) -> Array:
        """Express a map of ``rows`` as a map of the working basis."""
        return factor if self._change is None else factor @ self._change.basis.T


class NullSpaceGroups(NamedTuple):
    """A partition of the rows into groups that only a scatter's null space tells apart."""

    labels: Array
    factor: Array  # a map of the working basis that puts different groups at least 1 apart
    rounding: float  # the squared distance that it may put within a group


def null_space_groups(working: WorkingBasis, whitening: Whitening) -> NullSpaceGroups | None:
    """Group the rows by their place in the null space, or return None if they all share one."""
    null_space = whitening.null_space
    if null_space.shape[1] == 0:
        return None
    generator = np.random.default_rng(0)
    # Distinct points almost never meet on three random lines, and sorting a line is cheap.
    lines = working.rows @ (null_space @ generator.standard_normal((null_space.shape[1], 3)))
    runs = np.zeros(lines.shape, np.intp)
    for line, run in zip(lines.T, runs.T, strict=True):
        order = np.argsort(line)
        run[order[1:]] = np.cumsum(np.diff(line[order]) > whitening.resolution)
    _, members, labels = np.unique(runs, axis=0, return_index=True, return_inverse=True)
    if len(members) == 1:
        return None
    centres = working.rows[members] @ null_space
    gaps, _ = search_neighbors(centres, centres, 1, own_rows(len(centres)), Workers())
    factor = null_space.T / np.sqrt(gaps.min())
    return NullSpaceGroups(labels.ravel(), factor, whitening.resolution**2 / gaps.min())
