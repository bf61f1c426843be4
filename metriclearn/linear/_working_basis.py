"""The coordinates in which a linear learner solves its problem."""

from functools import cached_property

import numpy as np
from scipy import sparse

from metriclearn._linalg import dense, fix_signs, principal_axes
from metriclearn._threads import Workers, row_blocks
from metriclearn._typing import Array, Samples

# Every iteration factorises a square matrix of this side.
MOST_DIMENSIONS = 4096


def check_dimensions(X: Samples) -> None:
    if min(X.shape) > MOST_DIMENSIONS:
        raise ValueError(
            f"X has {X.shape[0]:,} rows and {X.shape[1]:,} features, and a full matrix can be "
            f"learned only if one of the two is at most {MOST_DIMENSIONS:,}. "
            "Reduce the features first with PCA or TruncatedSVD."
        )


class WorkingBasis:
    """The training rows in coordinates that make the prior Euclidean, and the way back.

    The coordinates are the features times ``scales``, without those of scale 0, and centred unless
    they are sparse. With more features than rows, they are instead an orthonormal basis of the
    rows' span. Distances between the rows are the same either way.
    """

    def __init__(self, X: Samples, scales: Array, workers: Workers, reduce: bool = True) -> None:
        check_dimensions(X)
        self._workers = workers
        self._n_features, self._kept = X.shape[1], np.flatnonzero(scales)
        self._scales = scales[self._kept]
        varying = X if scales.all() else X[:, self._kept]
        if sparse.issparse(X):
            self.rows = varying @ sparse.diags_array(self._scales)
        else:
            self.rows = np.subtract(varying, np.einsum("ij->j", varying) / len(X), order="C")
            self.rows *= self._scales
        self._wide_rows: Samples | None = None
        if reduce and self.rows.shape[1] > self.rows.shape[0]:
            self._reduce_to_span()
        self.n_dims: int = self.rows.shape[1]

    def _reduce_to_span(self) -> None:
        gram = dense(self.rows @ self.rows.T)
        gram -= gram.mean(axis=0)
        gram -= gram.mean(axis=1, keepdims=True)
        values, vectors = principal_axes(gram)
        spanned = values > 1e-12 * values[0]
        lengths, vectors = np.sqrt(values[spanned]), vectors[:, spanned]
        # The axes are combinations of the rows. Listing them would make sparse input dense.
        self._wide_rows, self._combinations = self.rows, vectors / lengths
        self.rows = vectors * lengths

    @cached_property
    def covariance(self) -> Array:
        n_rows = self.rows.shape[0]
        blocks = row_blocks(n_rows, max(2048, n_rows // 8 + 1))
        products = self._workers.map(lambda b: dense(self.rows[b].T @ self.rows[b]), blocks)
        means = self.rows.mean(axis=0) if sparse.issparse(self.rows) else np.zeros(self.n_dims)
        return sum(products) / n_rows - np.outer(means, means)

    def to_features(self, factor: Array) -> Array:
        """Express a map of the coordinates as a map of the original features."""
        if self._wide_rows is not None:
            factor = (factor @ self._combinations.T) @ self._wide_rows
        components = np.zeros((len(factor), self._n_features))
        components[:, self._kept] = factor * self._scales
        return components

    def from_features(self, components: Array) -> Array:
        """Express a map of the original features as a map of the coordinates."""
        factor = components[:, self._kept] / self._scales
        if self._wide_rows is not None:
            factor = (factor @ self._wide_rows.T) @ self._combinations
        return factor

    def leading_rows(self, factor: Array, n_rows: int) -> tuple[Array, bool]:
        """Rotate a map so that its outputs are uncorrelated, and keep those of most variance.

        Also says whether any variance was lost.
        """
        variances, axes = principal_axes(factor @ self.covariance @ factor.T)
        return axes[:, :n_rows].T @ factor, bool((variances[n_rows:] > 1e-12 * variances[0]).any())

    def components(self, factor: Array, n_components: int) -> Array:
        """Return a map as ``components_``: ordered, with fixed signs, and padded with zero rows."""
        return self.padded(self.leading_rows(factor, n_components)[0], n_components)

    def padded(self, factor: Array, n_components: int) -> Array:
        """Return :meth:`components` for a map whose rows are already in order."""
        rows = fix_signs(self.to_features(factor[:n_components]))
        components = np.zeros((n_components, self._n_features))
        components[: len(rows)] = rows
        return components
