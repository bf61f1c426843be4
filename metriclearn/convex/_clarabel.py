"""What the conic models share: the size limit, the quadratic forms and the solver call."""

import warnings
from typing import Any

import numpy as np

from metriclearn._typing import Array

MOST_FEATURES = 50
MOST_COEFFICIENTS = 3_000_000


def check_size(n_constraints: int, n_dims: int, diagonal: bool = False) -> None:
    """Refuse before cvxpy is imported or anything large is built."""
    n_coefficients = n_constraints * (n_dims if diagonal else n_dims * (n_dims + 1) // 2)
    if n_coefficients > MOST_COEFFICIENTS or (n_dims > MOST_FEATURES and not diagonal):
        raise ValueError(
            f"This problem is too large for solver='cvxpy': {n_dims} features (limit "
            f"{MOST_FEATURES}) and {n_constraints:,} constraints give {n_coefficients:,} "
            f"coefficients (limit {MOST_COEFFICIENTS:,}). Use solver='auto', which proves the "
            "same optimum."
        )


def quadratic_coefficients(vectors: Array) -> Array:
    """Return a row for each vector v, whose product with the upper triangle of M is vᵀ M v."""
    first, second = np.triu_indices(vectors.shape[1])
    return vectors[:, first] * vectors[:, second] * np.where(first == second, 1, 2)


def solve(problem: Any) -> None:
    import cvxpy as cp

    # cvxpy warns of an inaccurate status. The caller certifies the answer, and warns if need be.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        try:
            # At the default step fraction of 0.99, Clarabel stalls on the log-det cones.
            problem.solve(cp.CLARABEL, accept_unknown=True, max_threads=1, max_step_fraction=0.8)
        except cp.SolverError as error:
            raise RuntimeError("Clarabel failed on this problem. Use solver='auto'.") from error
    if problem.status not in cp.settings.SOLUTION_PRESENT:
        raise RuntimeError(f"Clarabel ended with status {problem.status!r}. Use solver='auto'.")
