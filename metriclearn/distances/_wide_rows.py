"""Rows too wide for a square matrix, which are only ever multiplied by thin ones."""

import numpy as np
from scipy import sparse

from metriclearn._kernels.pairs import sparse_product
from metriclearn._linalg import BLOCK_ENTRIES, in_zeros
from metriclearn._threads import Workers, row_blocks
from metriclearn._typing import Array, Samples
from metriclearn.distances._points import nearly_centred, padded


class WideRows:
    """The features times ``scales``, in float32 and without those of scale 0.

    Products are padded with zero columns, as :class:`PairList` needs.
    """

    def __init__(self, X: Samples, scales: Array, workers: Workers) -> None:
        self.workers, self._n_features = workers, X.shape[1]
        self._kept = np.flatnonzero(scales)
        self._scales = scales[self._kept]
        self.n_rows, self.n_dims = X.shape[0], len(self._kept)
        if sparse.issparse(X):
            scaled = nearly_centred(X[:, self._kept]) @ sparse.diags_array(self._scales)
            self.values = scaled.astype(np.float32)
            self._transposed = self.values.T.tocsr()
        else:
            self.values, means = np.empty((self.n_rows, self.n_dims), np.float32), X.mean(0, float)
            for block in row_blocks(self.n_rows, BLOCK_ENTRIES // X.shape[1]):
                self.values[block] = (X[block] - means)[:, self._kept] * self._scales
            self._transposed = self.values.T

    def _product(self, rows: Samples, matrix: Array) -> Array:
        matrix = padded(matrix, len(matrix), np.float32)
        out = np.zeros((rows.shape[0], matrix.shape[1]), np.float32)

        def multiply(block: slice) -> None:
            if sparse.issparse(rows):
                starts = rows.indptr[block.start : block.stop + 1]
                sparse_product(starts, rows.indices, rows.data, matrix, out[block])
            else:
                np.matmul(rows[block], matrix, out=out[block])

        self.workers.map(multiply, row_blocks(len(out), max(256, len(out) // 16 + 1)))
        return out

    def project(self, factor: Array) -> Array:
        """Return the rows times ``factor.T``."""
        return self._product(self.values, factor.T)

    def weighted_sums(self, weights: Array) -> Array:
        """Return ``weights.T`` times the rows."""
        return self._product(self._transposed, weights)[:, : weights.shape[1]].T

    def to_features(self, factor: Array, n_components: int) -> Array:
        """Express a map of these rows as one of the features, padded with zero rows."""
        return in_zeros(factor * self._scales, self._kept, n_components, self._n_features)

    def from_features(self, components: Array) -> Array:
        return np.divide(components[:, self._kept], self._scales).astype(np.float32, order="C")
