"""MMC as a conic program."""

import numpy as np

from metriclearn._typing import Array
from metriclearn.convex._clarabel import quadratic_coefficients, solve


def solve_separation(
    dissimilar: Array, weights: Array, squared: bool, diagonal: bool, share: float
) -> Array:
    """Maximise ``(1 - share) log spread(M) + share / d * log det(M)`` subject to ``tr(M) = 1``.

    ``dissimilar`` holds one difference vector per pair. Returns M, or its diagonal.
    """
    import cvxpy as cp

    n_dims = dissimilar.shape[1]
    lengths = np.linalg.norm(dissimilar, axis=1)
    directions = dissimilar[lengths > 0] / lengths[lengths > 0, None]
    costs = (weights * lengths ** (2 if squared else 1))[lengths > 0]
    if diagonal:
        matrix = cp.Variable(n_dims, nonneg=True)
        distances = directions**2 @ matrix
        trace, log_det = cp.sum(matrix), cp.sum(cp.log(matrix))
    else:
        matrix = cp.Variable((n_dims, n_dims), PSD=True)
        distances = quadratic_coefficients(directions) @ matrix[np.triu_indices(n_dims)]
        trace, log_det = cp.trace(matrix), cp.log_det(matrix)
    gain = costs / costs.sum() @ (distances if squared else cp.sqrt(distances))
    if share:
        gain = (1 - share) * (1 if squared else 2) * cp.log(gain) + share / n_dims * log_det
    solve(cp.Problem(cp.Maximize(gain), [trace == n_dims]))
    return np.asarray(matrix.value) / n_dims
