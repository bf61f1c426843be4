"""Samples in a solver's coordinates, with the two products that every iteration needs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable

import numpy as np
from numpy.typing import DTypeLike
from scipy import sparse

from metriclearn._kernels.pairs import LANES, add_own_share, gather_partners
from metriclearn._linalg import BLOCK_ENTRIES, squared_norms
from metriclearn._threads import Workers, row_blocks
from metriclearn._typing import Array, Samples
from metriclearn.distances._pair_list import PairList
from metriclearn.distances._scatter import differences

# Given the number of a block, yields pair lists that cover its rows once, with their weights.
WeightedPairs = Callable[[int], Iterable[tuple[PairList, Array]]]


def padded(matrix: Array, n_rows: int, dtype: DTypeLike) -> Array:
    out = np.zeros((n_rows, -(-matrix.shape[1] // LANES) * LANES), dtype)
    out[: len(matrix), : matrix.shape[1]] = matrix
    return out


def nearly_centred(X: Samples) -> Samples:
    """Centre the mostly filled columns of a sparse X, since only their means can be huge."""
    is_filled = np.bincount(X.indices, minlength=X.shape[1]) > X.shape[0] / 2
    means = sparse.csr_array((X.mean(axis=0) * is_filled)[None])
    return X - means[np.zeros(X.shape[0], int)]


class Points(ABC):
    """The rows of ``X @ basis``, cut into blocks that depend on the data's size alone.

    Sums over the blocks are taken in order, so results do not depend on the number of threads.
    """

    def __init__(self, n_rows: int, n_dims: int, workers: Workers) -> None:
        self.n_rows, self.n_dims, self.workers = n_rows, n_dims, workers
        # A block should take half a millisecond or more, to repay waking a thread.
        worthwhile = max(1, n_rows * (n_dims + 48) ** 2 // 12_000_000)
        worthwhile = max(1, min(worthwhile, n_rows // 512))  # thinner products are slower
        n_blocks = min(32, 1 << (worthwhile.bit_length() - 1))
        self.blocks = row_blocks(n_rows, max(64, -(-n_rows // n_blocks)))

    @abstractmethod
    def project(self, factor: Array, dtype: DTypeLike = np.float64, is_kept: bool = False) -> Array:
        """Return the points times ``factor.T``, padded with zeros.

        The next call overwrites the result, unless it ``is_kept``.
        """

    @abstractmethod
    def measure(self, factor: Array, pairs: PairList, dtype: DTypeLike = np.float64) -> Array:
        """Return the squared distances under ``factor`` of a list that covers every row."""

    def scatter_of(self, pairs: PairList, weights: Array, dtype: DTypeLike = np.float64) -> Array:
        """Apply :meth:`scatter` to one list that covers every row."""
        rows = self.blocks
        return self.scatter(lambda b: [(pairs.part(rows[b]), weights[pairs.span(rows[b])])], dtype)

    @abstractmethod
    def scatter(self, weighted_pairs: WeightedPairs, dtype: DTypeLike = np.float64) -> Array:
        """Sum w (u - v)(u - v)ᵀ over the pairs of every block."""

    @abstractmethod
    def weighted_sums(self, weights: Array) -> Array:
        """Return ``weights.T`` times the points, for weights whose columns sum to 0."""


class _DensePoints(Points):
    def __init__(self, X: Array, basis: Array, workers: Workers) -> None:
        super().__init__(len(X), basis.shape[1], workers)
        self._buffers: dict[str, Array] = {}
        self._rows: dict[np.dtype, Array] = {np.dtype(np.float64): self._times(X, basis, "points")}

    def _buffer(self, name: str, n_columns: int, dtype: DTypeLike) -> Array:
        """Return the named buffer, which is kept since fresh memory costs a page fault per 4 kB."""
        n_bytes = self.n_rows * n_columns * np.dtype(dtype).itemsize
        if name not in self._buffers or len(self._buffers[name]) < n_bytes:
            self._buffers[name] = np.empty(self.n_rows * n_columns * 8, np.uint8)
        return self._buffers[name][:n_bytes].view(dtype).reshape(self.n_rows, n_columns)

    def _times(self, rows: Array, matrix: Array, name: str) -> Array:
        matrix = padded(matrix, rows.shape[1], rows.dtype)
        out = self._buffer(name, matrix.shape[1], rows.dtype)
        self.workers.map(lambda block: np.matmul(rows[block], matrix, out=out[block]), self.blocks)
        return out

    def _as(self, dtype: DTypeLike) -> Array:
        if np.dtype(dtype) not in self._rows:
            self._rows[np.dtype(dtype)] = self._rows[np.dtype(np.float64)].astype(dtype)
        return self._rows[np.dtype(dtype)]

    def project(self, factor: Array, dtype: DTypeLike = np.float64, is_kept: bool = False) -> Array:
        projected = self._times(self._as(dtype), factor.T, "kept" if is_kept else "projected")
        self._buffers.pop("kept", None)
        return projected

    def measure(self, factor: Array, pairs: PairList, dtype: DTypeLike = np.float64) -> Array:
        projected = self.project(factor, dtype)
        return np.concatenate(
            self.workers.map(
                lambda rows: pairs.part(rows).squared_distances(projected), self.blocks
            )
        )

    def scatter(self, weighted_pairs: WeightedPairs, dtype: DTypeLike = np.float64) -> Array:
        # With W the weights and D the degrees, the scatter is XᵀY + YᵀX for Y = (D / 2 - W) X.
        # A block writes only its own rows of Y, and a pair costs d operations, not d².
        rows = self._as(dtype)
        sums = self._buffer("sums", rows.shape[1], dtype)
        degrees = np.empty((len(self.blocks), self.n_rows))

        def gather(block: int) -> None:
            degrees[block] = 0
            for pairs, weights in weighted_pairs(block):
                gather_partners(rows, *pairs, weights, sums[pairs.rows], degrees[block])

        def multiply(block: slice) -> Array:
            add_own_share(rows, block.start, degrees, sums[block])
            return rows[block].T @ sums[block]

        self.workers.map(gather, range(len(self.blocks)))
        half, *others = self.workers.map(multiply, self.blocks)
        for other in others:
            half += other
        half = half[: self.n_dims, : self.n_dims]
        return np.add(half, half.T, dtype=np.float64)

    def weighted_sums(self, weights: Array) -> Array:
        rows = self._as(weights.dtype)
        total, *others = self.workers.map(lambda block: weights[block].T @ rows[block], self.blocks)
        for other in others:
            total += other
        return total[:, : self.n_dims].astype(np.float64)


class _SparsePoints(Points):
    """Points of a sparse X, for which the dense ``X @ basis`` is never formed."""

    def __init__(self, X: Samples, basis: Array, workers: Workers) -> None:
        super().__init__(X.shape[0], basis.shape[1], workers)
        self._X, self._basis = nearly_centred(X), basis

    def project(self, factor: Array, dtype: DTypeLike = np.float64, is_kept: bool = False) -> Array:
        projected = self._X @ padded(self._basis @ factor.T, len(self._basis), np.float64)
        projected -= projected.mean(axis=0)
        return projected

    def measure(self, factor: Array, pairs: PairList, dtype: DTypeLike = np.float64) -> Array:
        to_output, indices = self._basis @ factor.T, pairs.to_array()

        def measure_block(block: slice) -> Array:
            return squared_norms(differences(self._X, indices[block]) @ to_output)

        blocks = row_blocks(len(indices), BLOCK_ENTRIES // len(factor))
        return np.concatenate(self.workers.map(measure_block, blocks))

    def scatter(self, weighted_pairs: WeightedPairs, dtype: DTypeLike = np.float64) -> Array:
        X, degrees = self._X, np.zeros(self.n_rows)
        crossed = np.zeros((X.shape[1], X.shape[1]))
        for block in range(len(self.blocks)):
            for pairs, weights in weighted_pairs(block):
                shape = len(pairs.starts) - 1, self.n_rows
                links = sparse.csr_array((weights, pairs.partners, pairs.starts), shape, copy=True)
                links.eliminate_zeros()
                degrees += links.sum(axis=0)
                degrees[pairs.rows] += links.sum(axis=1)
                for rows in row_blocks(shape[0], BLOCK_ENTRIES // X.shape[1]):
                    crossed += X[pairs.rows][rows].T @ (links[rows] @ X).toarray()
        total = (X.T @ (X * degrees[:, None])).toarray() - crossed - crossed.T
        return self._basis.T @ total @ self._basis

    def weighted_sums(self, weights: Array) -> Array:
        return (weights.T @ self._X) @ self._basis


def make_points(X: Samples, basis: Array, workers: Workers) -> Points:
    """Return the points ``X @ basis``. A dense X must be centred."""
    return (_SparsePoints if sparse.issparse(X) else _DensePoints)(X, basis, workers)
