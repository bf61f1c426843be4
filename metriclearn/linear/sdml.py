"""Sparse determinant metric learning."""

import warnings
from dataclasses import KW_ONLY, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.linalg import eigvalsh

from metriclearn._linalg import EPSILON, cholesky, cholesky_inverse
from metriclearn._typing import Array
from metriclearn._validation import check_number
from metriclearn.base import estimator_parameters
from metriclearn.linear._fit_context import FitContext
from metriclearn.linear._pair_learner import Limits, PairLearner, WeightedPairs
from metriclearn.linear._prior import check_prior, distinct_pairs, prior_factor, scarcity
from metriclearn.linear._working_basis import MOST_DIMENSIONS, WorkingBasis
from metriclearn.objectives.sparse_precision import SparsePrecision
from metriclearn.solvers.descent import minimise_to_gap
from metriclearn.solvers.projected_gradient import ProjectedGradient
from metriclearn.solvers.solution import Solution

# With balance="auto", the similar pairs weigh this many times as much as the prior.
PULL = 4.0
# The share that is used of the largest push under which the problem has a minimum.
SAFE_SHARE = 0.9


@estimator_parameters
class SDML(PairLearner):
    """A metric whose matrix is sparse, so that few pairs of features interact.

    With d the squared distance under A, it minimises::

        tr(A A₀⁻¹) - log det A  +  balance (Σ_similar d - Σ_dissimilar d)  +  sparsity Σ_i≠j |A_ij|

    Unless the prior is a matrix, the features are first scaled so that A₀ is the identity.

    Parameters
    ----------
    center : bool, default=False
        Subtract ``mean_`` in ``transform``. Distances stay the same, and survive a cast to float32
        even if a feature lies far from zero.
    balance : float or "auto", default="auto"
        The weight of the pairs against the prior. The problem has no minimum if this is too large,
        and it is then lowered with a warning. "auto" gives the two sums separate weights, keeps the
        second safely small, and lowers both if pairs are few for the number of features.
    sparsity : float, default=0.05
        The weight of the L1 penalty. Higher values set more entries to zero.
    prior : {"auto", "diagonal", "isotropic"} or ndarray, default="auto"
        The prior A₀ is Euclidean on standardised features ("diagonal"), Euclidean on the features
        as given ("isotropic"), or the given positive definite matrix. "auto" takes the second only
        where it gives plainly better neighbours on the training labels.
    n_pairs : int, optional
        Pairs of each kind that :meth:`fit` draws, or all of a kind where there are fewer. Defaults
        to ten per row, but at least 20,000 and at most 200,000.
    n_neighbors : int or None, default=10
        After the random pairs, :meth:`fit` learns again from each row's nearest rows of its own
        class and of other classes, this many of each. None keeps the random pairs.
    n_components : int, optional
        Keep this many leading components of the optimum. Defaults to the number of features.
    tol : float, default=1e-3
        Stop once ``duality_gap_`` is at most this.
    max_iter : int, default=10000
        The most iterations in each pass.
    warm_start : bool, default=False
        Start from the last fit. The problem stays the same.
    n_jobs : int, optional
        The number of threads. None takes as many as BLAS is allowed, and -1 takes every core. The
        result does not depend on it.
    verbose : bool, default=False
        Show a progress bar with the objective and the gap.
    random_state : int, RandomState or Generator, optional
        Seeds the pairs that :meth:`fit` draws.

    Attributes
    ----------
    components_ : ndarray of shape (n_components, n_features)
        The map L, for which A = LᵀL. Its outputs are uncorrelated on the training rows, and fall in
        variance.
    balance_ : ndarray of shape (2,)
        The weights that the similar and the dissimilar sum were given.
    objective_ : float
        The objective of the last pass, less its minimum for ``sparsity=0``.
    duality_gap_ : float
        (objective - proven lower bound) / objective, or NaN if ``n_components`` cut the optimum.
    converged_ : bool
        Whether the last pass met ``tol``.
    n_iter_ : int
        The number of iterations over all passes.
    history_ : list of dict
        The "pass", "iteration", "seconds", "objective" and "duality_gap" after each iteration.
    near_pairs_ : bool
        Whether :meth:`fit` learned from near pairs. See :doc:`/mmc` for when it does not.
    prior_ : str
        The kind of prior that was used: "diagonal", "isotropic" or "matrix".
    feature_importances_ : ndarray of shape (n_features,)
        Each feature's variance times its entry on the diagonal of A, as a share of the sum.
    mean_, var_ : ndarray of shape (n_features,)
        The mean and the variance of each feature in the fit.
    n_features_in_ : int
        The number of features in the fit.
    feature_names_in_ : ndarray of str
        Their names, if X had column names.

    References
    ----------
    Qi, Tang, Zha, Chua and Zhang (2009). An efficient sparse metric learning in high-dimensional
    space via l1-penalized log-determinant regularization. International Conference on Machine
    Learning.

    Examples
    --------
    >>> from sklearn.datasets import load_wine
    >>> from metriclearn import SDML
    >>> A = SDML(sparsity=1).fit(*load_wine(return_X_y=True)).get_mahalanobis_matrix()
    >>> int((abs(A) < 1e-10).sum()) > 50
    True
    """

    _: KW_ONLY
    balance: float | str = "auto"
    sparsity: float = 0.05
    prior: str | ArrayLike = "auto"
    n_pairs: int | None = None
    n_neighbors: int | None = 10
    n_components: int | None = None
    tol: float = 1e-3
    max_iter: int = 10_000
    warm_start: bool = False
    n_jobs: int | None = None
    verbose: bool = False
    random_state: Any = None

    _stored = ("balance_?",)

    def _check_parameters(self) -> None:
        super()._check_parameters()
        if self.balance != "auto":
            check_number("balance", self.balance, allow_low=True)
        check_number("sparsity", self.sparsity, allow_low=True)
        check_prior(self.prior)

    def _costs(self, pull: Array, push: Array, caution: float) -> Array:
        """Return the matrix that multiplies A in the linear terms, kept positive definite."""
        costs = np.eye(len(pull))
        if not isinstance(self.prior, str):
            costs = cholesky_inverse(prior_factor(self.prior, len(pull)))
        if isinstance(self.balance, str):
            pull_weight = PULL / caution * np.trace(costs) / (np.trace(pull) or 1)
            costs += pull_weight * pull
            push_weight = SAFE_SHARE / caution**0.5 / eigvalsh(push, costs)[-1]
            self.balance_ = np.array([pull_weight, push_weight])
            return costs - push_weight * push
        balance, steepest = self.balance, eigvalsh(push - pull, costs)[-1]
        if balance * steepest > 1 - 1e-9:
            balance = SAFE_SHARE / steepest
            warnings.warn(
                f"At balance={self.balance}, the dissimilar pairs outweigh the prior, so "
                f"{balance:.3g} is used instead.",
                stacklevel=4,
            )
        self.balance_ = np.full(2, float(balance))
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
        working = WorkingBasis(context.X, context.scales, context.workers, reduce=False)
        pull, push = (working.pair_scatter(*kind).matrix for kind in (similar, dissimilar))
        if self.balance == "auto":
            pull += np.diag(context.floors_of(pull, working))
        caution = scarcity(context.X, context.scales, len(distinct_pairs(similar.pairs)))
        objective = SparsePrecision(costs := self._costs(pull, push, caution), self.sparsity)
        starts = [np.zeros_like(costs), -costs]
        if start is not None:
            factor = working.from_features(start)
            if (upper := cholesky(factor.T @ factor)) is not None:
                starts.append(cholesky_inverse(upper) - costs)
        first = min((objective.proximal_point(guess, 0) for guess in starts), key=lambda p: p.value)
        solution = minimise_to_gap(objective, ProjectedGradient(), first, *limits, context.history)
        context.history.end_pass(solution.n_iter)
        factor, is_cut = working.leading_rows(solution.factor, n_components)
        gap = np.nan if is_cut else solution.gap
        # The costs are sums of products, whose errors the matrix magnifies.
        sizes = np.sqrt(np.diag(costs + self.balance_[1] * push))
        error = 8 * EPSILON * np.linalg.norm(solution.factor * sizes) ** 2
        components = working.components(factor, n_components)
        return replace(
            solution, factor=components, gap=gap, rounding=error / (solution.objective or 1)
        )
