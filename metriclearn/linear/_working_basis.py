"""The coordinates in which a linear learner solves its problem."""

from functools import cached_property

import numpy as np
from scipy import sparse

from metriclearn._linalg import BLOCK_ENTRIES, EPSILON, dense, fix_signs, in_zeros, principal_axes
from metriclearn._threads import Workers, row_blocks
from metriclearn._typing import Array, Samples
from metriclearn.distances import Scatter, differences, pair_scatter

# Every iteration factorises a square matrix of this side.
MOST_DIMENSIONS = 4096
# So few rows span a space in which the full problem is quick, for up to so many features.
FEW_ROWS, MOST_FEATURES_IF_FEW_ROWS = 1024, 16_384


def needs_low_rank(X: Samples) -> bool:
    n_rows, n_features = X.shape
    return n_features > (MOST_FEATURES_IF_FEW_ROWS if n_rows <= FEW_ROWS else MOST_DIMENSIONS)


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
    rows' span. Distances between the rows are the same either way, but not in a ``subspace``.
    """

    def __init__(
        self,
        X: Samples,
        scales: Array,
        workers: Workers,
        reduce: bool = True,
        subspace: Array | None = None,
    ) -> None:
        if subspace is None:
            check_dimensions(X)
        self._given, self._workers = X, workers
        self._n_features, self._kept = X.shape[1], np.flatnonzero(scales)
        self._scales = scales[self._kept]
        varying = X if scales.all() else X[:, self._kept]
        if sparse.issparse(X):
            self.rows = varying @ sparse.diags_array(self._scales)
            self._offsets = np.zeros(len(self._kept))
        else:
            means = np.einsum("ij->j", varying, dtype=np.float64) / len(X)
            self.rows, self._offsets = np.subtract(varying, means, order="C"), means * self._scales
            self.rows *= self._scales
        self._wide_rows: Samples | None = None
        # The size of the rows' variation outside the coordinates, unless it is rounding error.
        self.omitted = 0.0
        if subspace is not None:
            self._wide_rows, self._combinations = subspace, np.eye(len(subspace))
            self.rows = self.rows @ subspace.T
            self.rows -= self.rows.mean(axis=0)
            self._offsets = self._offsets @ subspace.T
        elif reduce and self.rows.shape[1] > self.rows.shape[0]:
            self._reduce_to_span()
        self.n_dims: int = self.rows.shape[1]

    def _reduce_to_span(self) -> None:
        gram = dense(self.rows @ self.rows.T)
        n_rows, shared = len(gram), gram.mean()
        gram -= gram.mean(axis=0)
        gram -= gram.mean(axis=1, keepdims=True)
        values, vectors = principal_axes(gram)
        spanned = values > 1e-12 * values[0]
        largest, offset = values[0] + n_rows * abs(shared), np.abs(self._offsets).max()
        if (n_left := n_rows - spanned.sum()) > 1:  # centring accounts for one
            mixture = vectors[:, ~spanned] @ np.random.default_rng(0).standard_normal(n_left)
            left = np.linalg.norm((mixture - mixture.mean()) @ self.rows) / np.sqrt(n_rows)
            noise = np.linalg.norm(self._offsets) + np.sqrt(largest / n_rows)
            self.omitted = float(left) if left > 64 * EPSILON * noise * np.sqrt(n_left) else 0.0
        lengths, vectors = np.sqrt(values[spanned]), vectors[:, spanned]
        self.noise = EPSILON * (offset + largest / lengths / np.sqrt(n_rows))
        # The axes are combinations of the rows. Listing them would make sparse input dense.
        self._wide_rows, self._combinations = self.rows, vectors / lengths
        self.rows = vectors * lengths

    @cached_property
    def _means(self) -> Array:
        # Centring leaves a mean that is rounding error, which matters beside a faint direction.
        return self.rows.mean(axis=0)

    def _centred(self, block: slice) -> Array:
        return dense(self.rows[block]) - self._means

    @cached_property
    def covariance(self) -> Array:
        n_rows = self.rows.shape[0]
        blocks = row_blocks(n_rows, max(2048, n_rows // 8 + 1))
        products = self._workers.map(lambda b: dense(self.rows[b].T @ self.rows[b]), blocks)
        return sum(products) / n_rows - np.outer(self._means, self._means)

    @cached_property
    def sizes(self) -> Array:
        """The root mean square of each coordinate."""
        return np.sqrt(np.diag(self.covariance).clip(min=0) + self._means**2)

    @cached_property
    def noise(self) -> Array:
        """The rounding error of each coordinate, with that of the features as they were given."""
        return EPSILON * np.hypot(self.sizes, self._offsets)

    def has_swamped_feature(self) -> bool:
        """Say whether a few huge cells have pushed the rest of a feature towards rounding error."""
        sizes = np.ma.masked_equal(np.abs(dense(self._given[:: 1 + self._given.shape[0] // 50])), 0)
        largest = dense(abs(self._given).max(axis=0))
        return bool((largest > 1e9 * np.ma.median(sizes, axis=0).filled(np.inf)).any())

    def total_scatter(self, degrees_lost: int = 0) -> Scatter:
        n_rows = self.rows.shape[0]
        weights = np.full(n_rows, 1 / (n_rows - degrees_lost))
        return Scatter(self.covariance * weights.sum(), weights, self._centred)

    def pair_scatter(self, pairs: Array, weights: Array) -> Scatter:
        matrix = pair_scatter(self.rows, pairs, weights, self._workers)
        return Scatter(matrix, weights, lambda block: dense(differences(self.rows, pairs[block])))

    def covariance_under(self, factor: Array) -> Array:
        """Return the covariance of a map's outputs, from the rows if the matrix would cancel."""
        covariance = factor @ self.covariance @ factor.T
        if np.linalg.norm(factor * self.sizes) ** 2 <= 1e6 * np.trace(covariance):
            return covariance
        n_rows = self.rows.shape[0]
        blocks = row_blocks(n_rows, BLOCK_ENTRIES // max(factor.shape))
        outputs = (self._centred(block) @ factor.T for block in blocks)
        return sum((rows.T @ rows for rows in outputs), np.zeros_like(covariance)) / n_rows

    def to_features(self, factor: Array) -> Array:
        """Express a map of the coordinates as a map of the original features."""
        if self._wide_rows is not None:
            factor = (factor @ self._combinations.T) @ self._wide_rows
        return in_zeros(factor * self._scales, self._kept, len(factor), self._n_features)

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
        variances, axes = principal_axes(self.covariance_under(factor))
        return axes[:, :n_rows].T @ factor, bool((variances[n_rows:] > 1e-12 * variances[0]).any())

    def components(self, factor: Array, n_components: int) -> Array:
        """Return a map as ``components_``: ordered, with fixed signs, and padded with zero rows."""
        return self.padded(self.leading_rows(factor, n_components)[0], n_components)

    def padded(self, factor: Array, n_components: int) -> Array:
        """Return :meth:`components` for a map whose rows are already in order."""
        rows = fix_signs(self.to_features(factor[:n_components]))
        return in_zeros(rows, slice(None), n_components, self._n_features)
