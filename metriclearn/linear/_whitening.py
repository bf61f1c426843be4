"""Coordinates in which the linear part of an objective is a trace."""

from typing import NamedTuple

import numpy as np

from metriclearn._linalg import principal_axes, squared_norms
from metriclearn._threads import Workers
from metriclearn._typing import Array
from metriclearn.distances._neighbors import own_rows, search_neighbors
from metriclearn.linear._working_basis import WorkingBasis


class Whitening(NamedTuple):
    """A change of basis that turns a scatter matrix into the identity."""

    basis: Array  # whitened points are working.rows @ basis
    inverse: Array  # a map of the working basis, times this, is a map of whitened points
    precision: Array  # the diagonal of the inverse prior matrix, whitened
    null_space: Array  # orthonormal columns with no scatter, along which stretching is free


def whiten(scatter: Array, alpha: float, prior_precision: float) -> Whitening:
    """Turn ``scatter + alpha * prior_precision * I`` into the identity, on its range."""
    if alpha:
        values, vectors = principal_axes(scatter)
        values = np.maximum(values, 0) + alpha * prior_precision
        roots = np.sqrt(values)
        return Whitening(vectors / roots, vectors * roots, prior_precision / values, vectors[:, :0])
    # A unit diagonal keeps a feature that barely varies within classes out of the null space.
    deviations = np.sqrt(np.diag(scatter))[:, None]
    is_zero = deviations <= 1e-13 * deviations.max()
    deviations = np.where(is_zero, deviations.max() or 1.0, deviations)
    values, vectors = principal_axes(scatter / (deviations * deviations.T))
    kept = values > 1e-12 * values[0]
    roots = np.sqrt(values[kept])
    return Whitening(
        vectors[:, kept] / deviations / roots,
        vectors[:, kept] * deviations * roots,
        np.zeros(len(roots)),
        np.linalg.qr(vectors[:, ~kept] / deviations)[0],
    )


def shrunk_whitener(scatter: Array, shrinkage: float, total: Array) -> Array:
    """Return columns that whiten a scatter, once it is blended with an identity of the same trace.

    Directions that vary only in the ``total`` scatter get a large, finite weight.
    """
    typical = (np.trace(scatter) or np.trace(total)) / len(scatter)
    basis = whiten((1 - shrinkage) * scatter, max(shrinkage, 1e-12), typical).basis
    # Where nothing varies, that weight would only magnify rounding error.
    variances = np.einsum("ij,ij->j", total @ basis, basis) / squared_norms(basis.T)
    return basis if shrinkage else basis[:, variances > 1e-13 * variances.max()]


class NullSpaceGroups(NamedTuple):
    """A partition of the rows into groups that only a scatter's null space tells apart."""

    labels: Array
    factor: Array  # a map of the working basis that puts different groups at least 1 apart


def null_space_groups(working: WorkingBasis, null_space: Array) -> NullSpaceGroups | None:
    """Group the rows by their place in a null space, or return None if they all share one."""
    if null_space.shape[1] == 0:
        return None
    generator = np.random.default_rng(0)
    # Distinct points almost never meet on three random lines, and sorting a line is cheap.
    lines = working.rows @ (null_space @ generator.standard_normal((null_space.shape[1], 3)))
    resolution = 1e-5 * np.sqrt(np.trace(working.covariance) / working.n_dims)
    runs = np.zeros(lines.shape, np.intp)
    for line, run in zip(lines.T, runs.T, strict=True):
        order = np.argsort(line)
        run[order[1:]] = np.cumsum(np.diff(line[order]) > resolution)
    _, members, labels = np.unique(runs, axis=0, return_index=True, return_inverse=True)
    if len(members) == 1:
        return None
    centres = working.rows[members] @ null_space
    gaps, _ = search_neighbors(centres, centres, 1, own_rows(len(centres)), Workers())
    return NullSpaceGroups(labels.ravel(), null_space.T / np.sqrt(gaps.min()))
