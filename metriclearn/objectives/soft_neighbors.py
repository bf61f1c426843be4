"""The leave-one-out errors of NCA and MLKR, a block of rows at a time."""

import numpy as np

from metriclearn._kernels.soft_neighbors import shift_exponents, soft_errors
from metriclearn._linalg import dense, squared_norms
from metriclearn._threads import Workers, row_blocks
from metriclearn._typing import Array, Samples


class SoftNeighborError:
    """Each row picks a neighbour with a chance in proportion to exp(-squared distance).

    The error is the chance of picking another class, or the squared residual of the mean pick.
    """

    def __init__(
        self,
        rows: Samples,
        y: Array,
        is_regression: bool,
        workers: Workers,
        dtype: type = np.float64,
    ) -> None:
        self._rows, self._y = rows.astype(dtype, copy=False), y.astype(np.float64)
        self._is_regression, self._workers = is_regression, workers
        self._blocks = row_blocks(len(y), max(256, min(len(y) // 4, 10**9 // len(y) // 50)))

    def __call__(self, factor: Array) -> tuple[float, Array]:
        rows, n_rows = self._rows, len(self._y)
        mapped = rows @ factor.T.astype(rows.dtype)
        mapped -= mapped.mean(axis=0)
        # Their product is minus the squared distance, up to a constant in each row.
        left = np.column_stack([2 * mapped, np.ones(n_rows, rows.dtype)])
        right = np.vstack([mapped.T, -squared_norms(mapped)])
        height = int(np.clip(2**18 // n_rows, 48, 256))

        def add_up(block: slice) -> tuple[float, Array, Array]:
            error, degrees = 0.0, np.zeros(n_rows)
            crossed, space = np.zeros((rows.shape[1],) * 2), np.empty((height, n_rows), rows.dtype)
            for first in range(block.start, block.stop, height):
                own = slice(first, min(first + height, block.stop))
                tile = np.matmul(left[own], right, out=space[: own.stop - first])
                shift_exponents(tile, first)
                np.exp(tile, out=tile)
                error += soft_errors(tile, first, self._y, self._is_regression, degrees)
                crossed += rows[own].T @ (tile @ rows)
            return error, degrees, crossed

        error, degrees, crossed = 0.0, np.zeros(n_rows), np.zeros((rows.shape[1],) * 2)
        for wave in row_blocks(len(self._blocks), 16):
            for part in self._workers.map(add_up, self._blocks[wave]):
                error, degrees, crossed = error + part[0], degrees + part[1], crossed + part[2]
        return error, dense(rows.T @ (rows * degrees[:, None])) - crossed - crossed.T
