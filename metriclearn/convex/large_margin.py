"""LMNN over a list of triplets, as a semidefinite program."""

import numpy as np

from metriclearn._linalg import psd_factor
from metriclearn._typing import Array
from metriclearn.convex._clarabel import quadratic_coefficients, solve


def solve_large_margin(
    to_targets: Array, to_impostors: Array, costs: Array, margin: float, alpha: float
) -> tuple[Array, Array]:
    """Minimise ``tr(M) + costs @ slack - alpha * log det(M)`` subject to the margins.

    The first two arguments hold one difference vector per triplet.
    Returns a factor of M, and each triplet's multiplier.
    """
    import cvxpy as cp

    n_dims = to_targets.shape[1]
    if len(costs) == 0:
        return np.sqrt(alpha) * np.eye(n_dims), costs
    # Solve for M / unit, in which impostors lie about one margin away.
    unit = margin / (np.mean(to_impostors**2) * n_dims or 1.0)
    gains = quadratic_coefficients(to_impostors) - quadratic_coefficients(to_targets)
    matrix = cp.Variable((n_dims, n_dims), PSD=True)
    slack = cp.Variable(len(costs), nonneg=True)
    margins = (unit / margin * gains) @ matrix[np.triu_indices(n_dims)] + slack >= 1
    cost = unit * cp.trace(matrix) + margin * costs @ slack
    if alpha:
        cost -= alpha * cp.log_det(matrix)
    cost_unit = min(unit, margin * costs.mean())
    solve(cp.Problem(cp.Minimize(cost / cost_unit), [margins]))
    multipliers = np.clip(np.asarray(margins.dual_value) * cost_unit / margin, 0, costs)
    return psd_factor(unit * np.asarray(matrix.value)), multipliers
