"""Sparse determinant metric learning."""

import warnings
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.linalg import eigvalsh

from metriclearn._linalg import cholesky, cholesky_inverse
from metriclearn._typing import Array
from metriclearn._validation import check_number
from metriclearn.distances._scatter import pair_scatter
from metriclearn.linear._fit_context import FitContext
from metriclearn.linear._pair_learner import Limits, PairLearner, WeightedPairs
from metriclearn.linear._prior import check_prior, prior_factor
from metriclearn.linear._working_basis import MOST_DIMENSIONS, WorkingBasis
from metriclearn.objectives.sparse_precision import SparsePrecision
from metriclearn.solvers.descent import descend
from metriclearn.solvers.projected_gradient import ProjectedGradient
from metriclearn.solvers.solution import Solution

# With balance="auto", the similar pairs weigh this many times as much as the prior.
PULL = 4.0
# The share that is used of the largest push under which the problem has a minimum.
SAFE_SHARE = 0.9


class SDML(PairLearner):
    """A metric whose matrix is sparse, so that few pairs of features interact (Qi et al., 2009).

    With d the squared distance under A, it minimises::

        tr(A A₀⁻¹) - log det A  +  balance (Σ_similar d - Σ_dissimilar d)  +  sparsity Σ_i≠j |A_ij|

    ``objective_`` is the excess over the optimum for ``sparsity=0``. Unless the prior is a matrix,
    the features are first scaled as for :class:`MMC`, whose other parameters and attributes apply.

    Parameters
    ----------
    balance : float or "auto", default="auto"
        The problem has no minimum if this is too large, and it is then lowered with a warning.
        "auto" weighs the two sums apart, and keeps the second safely small.
    sparsity : float, default=0.05
    prior : {"auto", "diagonal", "isotropic"} or ndarray, default="auto"

    Examples
    --------
    >>> from sklearn.datasets import load_wine
    >>> from metriclearn import SDML
    >>> A = SDML(sparsity=1).fit(*load_wine(return_X_y=True)).get_mahalanobis_matrix()
    >>> int((abs(A) < 1e-10).sum()) > 50
    True
    """

    def __init__(
        self,
        *,
        balance: float | str = "auto",
        sparsity: float = 0.05,
        prior: str | ArrayLike = "auto",
        n_pairs: int | None = None,
        n_neighbors: int | None = 10,
        n_components: int | None = None,
        tol: float = 1e-3,
        max_iter: int = 10_000,
        warm_start: bool = False,
        n_jobs: int | None = None,
        verbose: bool = False,
        random_state: Any = None,
    ) -> None:
        self.balance = balance
        self.sparsity = sparsity
        self.prior = prior
        self.n_pairs = n_pairs
        self.n_neighbors = n_neighbors
        self.n_components = n_components
        self.tol = tol
        self.max_iter = max_iter
        self.warm_start = warm_start
        self.n_jobs = n_jobs
        self.verbose = verbose
        self.random_state = random_state

    def _check_parameters(self) -> None:
        super()._check_parameters()
        if self.balance != "auto":
            check_number("balance", self.balance, allow_low=True)
        check_number("sparsity", self.sparsity, allow_low=True)
        check_prior(self.prior)

    def _costs(self, pull: Array, push: Array) -> Array:
        """The matrix that multiplies A in the linear terms, kept positive definite."""
        costs = np.eye(len(pull))
        if not isinstance(self.prior, str):
            costs = cholesky_inverse(prior_factor(self.prior, len(pull)))
        if isinstance(self.balance, str):
            costs += PULL * pull * (np.trace(costs) / (np.trace(pull) or 1))
            return costs - SAFE_SHARE / eigvalsh(push, costs)[-1] * push
        balance, steepest = self.balance, eigvalsh(push - pull, costs)[-1]
        if balance * steepest > 1 - 1e-9:
            balance = SAFE_SHARE / steepest
            warnings.warn(
                f"At balance={self.balance}, the dissimilar pairs outweigh the prior, so "
                f"{balance:.3g} is used instead.",
                stacklevel=4,
            )
        return costs + balance * (pull - push)

    def _solve(
        self,
        context: FitContext,
        similar: WeightedPairs,
        dissimilar: WeightedPairs,
        start: Array | None,
        n_components: int,
        limits: Limits,
    ) -> Solution:
        if context.X.shape[1] > MOST_DIMENSIONS:
            raise ValueError(
                f"SDML takes at most {MOST_DIMENSIONS:,} features, not {context.X.shape[1]:,}. "
                "Select features first, or reduce them with PCA."
            )
        # Sparsity belongs to the features, so they are not rotated into the rows' span.
        frame = WorkingBasis(context.X, context.scales, context.workers, reduce=False)
        scatters = (
            pair_scatter(frame.rows, *kind, context.workers) for kind in (similar, dissimilar)
        )
        objective = SparsePrecision(costs := self._costs(*scatters), self.sparsity)
        starts = [np.zeros_like(costs), -costs]
        if start is not None:
            factor = frame.from_features(start)
            if (upper := cholesky(factor.T @ factor)) is not None:
                starts.append(cholesky_inverse(upper) - costs)
        first = min((objective.proximal_point(guess, 0) for guess in starts), key=lambda p: p.value)
        solution = descend(objective, ProjectedGradient(objective), first, *limits, context.history)
        context.history.end_pass(solution.n_iter)
        factor, is_cut = frame.leading_rows(solution.factor, n_components)
        gap = np.nan if is_cut else solution.gap
        return replace(solution, factor=frame.components(factor, n_components), gap=gap)
