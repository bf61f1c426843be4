"""The leave-one-out errors of NCA and MLKR, a block of rows at a time."""

import numpy as np

from metriclearn._kernels.soft_neighbors import near_soft_errors, shift_exponents, soft_errors
from metriclearn._linalg import dense, squared_norms
from metriclearn._threads import Workers, row_blocks
from metriclearn._typing import Array, Samples


class SoftNeighborError:
    """The leave-one-out loss of a stochastic nearest-neighbour rule, as a function of L.

    Each row picks a neighbour with a probability in proportion to exp(-squared distance). Its loss
    is the probability of picking another class, or the squared residual of the expected target.
    The loss is summed over the first ``n_anchors`` rows, or over all.
    """

    def __init__(
        self,
        rows: Samples,
        y: Array,
        is_regression: bool,
        workers: Workers,
        dtype: type = np.float64,
        n_anchors: int | None = None,
    ) -> None:
        self._rows, self._y = rows.astype(dtype, copy=False), y.astype(np.float64)
        self._is_regression, self._workers = is_regression, workers
        # A sharp softmax leaves few neighbours that float32 can see, and visiting those is quicker.
        self._sparse_share = 0.12 if dtype == np.float32 else 0.0
        n_anchors = n_anchors or len(y)
        self._blocks = row_blocks(n_anchors, max(256, min(n_anchors // 4, 10**9 // len(y) // 50)))

    def __call__(self, factor: Array) -> tuple[float, Array]:
        rows, n_rows = self._rows, len(self._y)
        mapped = rows @ factor.T.astype(rows.dtype)
        mapped -= mapped.mean(axis=0)
        # Their product is minus the squared distance, up to a constant in each row.
        left = np.column_stack([2 * mapped, np.ones(n_rows, rows.dtype)])
        right = np.ascontiguousarray(np.vstack([mapped.T, -squared_norms(mapped)]))
        height = int(np.clip(2**18 // n_rows, 48, 256))

        def add_up(block: slice) -> tuple[float, Array, Array]:
            error, degrees = 0.0, np.zeros(n_rows)
            crossed, space = np.zeros((rows.shape[1],) * 2), np.empty((height, n_rows), rows.dtype)
            for first in range(block.start, block.stop, height):
                own = slice(first, min(first + height, block.stop))
                tile = np.matmul(left[own], right, out=space[: own.stop - first])
                shared = tile, first, self._y, self._is_regression, degrees
                if shift_exponents(tile, first) < self._sparse_share * tile.size:
                    sums = np.zeros_like(rows[own])
                    error += near_soft_errors(*shared, rows, sums)
                else:
                    np.exp(tile, out=tile)
                    error += soft_errors(*shared)
                    sums = tile @ rows
                crossed += rows[own].T @ sums
            return error, degrees, crossed

        error, degrees, crossed = 0.0, np.zeros(n_rows), np.zeros((rows.shape[1],) * 2)
        for wave in row_blocks(len(self._blocks), 16):
            for part in self._workers.map(add_up, self._blocks[wave]):
                error, degrees, crossed = error + part[0], degrees + part[1], crossed + part[2]
        return error, dense(rows.T @ (rows * degrees[:, None])) - crossed - crossed.T
