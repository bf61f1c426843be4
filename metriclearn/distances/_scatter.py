"""Weighted scatter matrices, the sums of w (u - v)(u - v)ᵀ over pairs, from the differences."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.linalg.lapack import dtpqrt

from metriclearn._linalg import BLOCK_ENTRIES, content_keys, dense, principal_axes, take_rows
from metriclearn._threads import Workers, row_blocks
from metriclearn._typing import Array, Samples


class Scatter(NamedTuple):
    """A weighted sum of outer products, with the rows that it was summed from."""

    matrix: Array
    weights: Array
    rows: Callable[[slice], Array]
    added: Array | float = 0.0  # what the matrix has on its diagonal besides the products

    def plus_diagonal(self, added: Array) -> "Scatter":
        return self._replace(matrix=self.matrix + np.diag(added), added=self.added + added)

    def axes(self, units: Array | float = 1.0, ridge: float = 0.0) -> tuple[Array, Array]:
        """Return the singular values and the right singular vectors of ``rows / units``.

        The matrix has the square of the rows' condition number. So it is factored only where that
        is harmless, once ``ridge`` is added to its eigenvalues. Otherwise the rows are.
        """
        values, vectors = principal_axes(self.matrix / np.outer(units, units))
        if values[-1] + ridge > 1e-6 * values[0]:
            return np.sqrt(values.clip(min=0)), vectors
        n_dims = len(values)
        upper = np.sqrt(self.added) * np.eye(n_dims)
        for block in row_blocks(len(self.weights), max(2 * n_dims, BLOCK_ENTRIES // n_dims)):
            rows = self.rows(block) * np.sqrt(self.weights[block, None])
            upper = dtpqrt(0, min(n_dims, 32), upper, rows)[0]  # the R of both, stacked
        _, roots, right = np.linalg.svd(upper / units)
        return roots, right.T


def pair_blocks(X: Samples, n_pairs: int) -> list[slice]:
    """Return blocks of pairs whose differences stay in the cache, or at least in bounded memory."""
    if sparse.issparse(X):
        return row_blocks(n_pairs, BLOCK_ENTRIES // (1 + 2 * X.nnz // X.shape[0]))
    return row_blocks(n_pairs, max(256, BLOCK_ENTRIES // 16 // X.shape[1]))


def differences(X: Samples, pairs: Array) -> Samples:
    rows = take_rows(X, pairs[:, 0])
    rows -= take_rows(X, pairs[:, 1])
    return rows


def squared_differences(X: Samples, pairs: Array) -> Iterator[tuple[slice, Samples]]:
    """Yield blocks of pairs with their differences squared entry by entry."""
    for block in pair_blocks(X, len(pairs)):
        rows = differences(X, pairs[block])
        yield block, rows * rows


def pair_lengths(X: Samples, pairs: Array) -> Array:
    """Return the squared Euclidean distance of each pair."""
    return np.concatenate([squares.sum(axis=1) for _, squares in squared_differences(X, pairs)])


def pair_scatter(X: Samples, pairs: Array, weights: Array, workers: Workers) -> Array:
    """Sum w (u - v)(u - v)ᵀ from the differences themselves, at d² operations per pair."""
    blocks, is_dense = pair_blocks(X, len(pairs)), not sparse.issparse(X)
    if is_dense and X.shape[1] > 128:  # the product then takes longer than gathering the rows
        blocks = row_blocks(len(pairs), 1024)

    def add_up(group: slice) -> Array:
        total = np.zeros((X.shape[1], X.shape[1]))
        for block in blocks[group]:
            rows = differences(X, pairs[block])
            if is_dense and weights[block].min() >= 0:
                rows *= np.sqrt(weights[block, None])
                total += rows.T @ rows  # BLAS takes half the time for a product with itself
            else:
                total += dense(rows.T @ (rows * weights[block, None]))
        return total

    total = np.zeros((X.shape[1], X.shape[1]))
    groups = row_blocks(len(blocks), 4)
    for wave in row_blocks(len(groups), 8):
        for part in workers.map(add_up, groups[wave]):
            total += part
    return total


def _dense_within_scatter(X: Array, bounds: Array, workers: Workers, weights: Array) -> Array:
    sizes = np.diff(bounds)
    # Taking off each group's first row leaves exact zeros where the group is constant.
    rows = X - np.repeat(X[bounds[:-1]], sizes, axis=0)
    members = sparse.csr_array((np.ones(len(X)), np.arange(len(X)), bounds))
    rows -= np.repeat(members @ rows / sizes[:, None], sizes, axis=0)
    if (weights != 1).any():
        rows *= np.repeat(np.sqrt(weights), sizes)[:, None]
    blocks = row_blocks(len(X), max(2048, len(X) // 8 + 1))
    return np.sum(workers.map(lambda block: rows[block].T @ rows[block], blocks), axis=0)


def within_scatter(
    X: Samples, bounds: Array, workers: Workers, weights: Array | None = None
) -> Array:
    """Sum the weighted scatters of the groups ``X[bounds[g]:bounds[g + 1]]``."""
    sizes = np.diff(bounds)
    weights = np.ones(len(sizes)) if weights is None else weights
    if not sparse.issparse(X):
        return _dense_within_scatter(X, bounds, workers, weights)
    # Differences from each group's first row stay sparse, and cancel few digits.
    pairs = np.column_stack([np.arange(X.shape[0]), np.repeat(bounds[:-1], sizes)])
    members = sparse.csr_array((np.ones(len(pairs)), pairs[:, 0], bounds))
    sums = members @ differences(X, pairs)
    scatter = pair_scatter(X, pairs, np.repeat(weights, sizes), workers)
    return scatter - dense(sums.T @ (sums * (weights / sizes)[:, None]))


def identical_rows(X: Samples, pairs: Array) -> Array:
    """Say which pairs join two equal rows."""
    # One random projection sets nearly all unequal rows apart, without gathering them.
    keys = content_keys(X)
    identical = keys[pairs[:, 0]] == keys[pairs[:, 1]]
    suspects = np.flatnonzero(identical)
    for block in pair_blocks(X, len(suspects)):
        identical[suspects[block]] = abs(differences(X, pairs[suspects[block]])).sum(axis=1) == 0
    return identical
