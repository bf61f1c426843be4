"""Metric learning from similar and dissimilar pairs."""

from dataclasses import KW_ONLY, replace
from typing import Any

import numpy as np

from metriclearn._typing import Array, Samples
from metriclearn._validation import check_flag, check_number, check_option
from metriclearn.base import estimator_parameters
from metriclearn.linear._fit_context import FitContext
from metriclearn.linear._low_rank import default_rank
from metriclearn.linear._mmc_problem import DiagonalProblem, FullProblem, Options
from metriclearn.linear._pair_learner import Limits, PairLearner, WeightedPairs
from metriclearn.linear._prior import PRIORS, distinct_pairs, scarcity
from metriclearn.linear._working_basis import needs_low_rank
from metriclearn.solvers.solution import Solution

SOLVERS = ("auto", "projected_gradient", "cvxpy")


@estimator_parameters
class MMC(PairLearner):
    """A metric that draws similar pairs together and keeps dissimilar pairs apart.

    With d the squared distance under a positive semidefinite A, ``alpha=0`` is the problem of
    Xing, Ng, Jordan and Russell (2002)::

        minimise Σ_similar d   subject to   Σ_dissimilar √d ≥ 1

    Its optimum usually has a rank of 1 to 3, so the default adds a log-det term that keeps A at
    full rank. See :doc:`/mmc`.

    Parameters
    ----------
    center : bool, default=False
        Subtract ``mean_`` in ``transform``. Distances stay the same, and survive a cast to float32
        even if a feature lies far from zero.
    alpha : float or "auto", default="auto"
        The strength of the pull towards the prior. "auto" is 2 + 10 n_features / n_similar_pairs,
        so that a few pairs move the metric only a little.
    prior : {"auto", "diagonal", "isotropic"}, default="auto"
        The prior A₀ is Euclidean on standardised features ("diagonal") or on the features as given
        ("isotropic"). "auto" takes the second only where it gives plainly better neighbours on the
        training labels.
    squared : bool, default=False
        Constrain Σ_dissimilar d instead. This has a closed form, of rank one if ``alpha=0``.
    diagonal : bool, default=False
        Learn one weight for each feature.
    scale : {"sum", "mean"}, default="sum"
        Whether the dissimilar pairs' distances have a sum of 1, as in the constraint, or a mean of
        1. Only the mean is independent of the number of pairs, as a fixed radius needs.
    n_pairs : int, optional
        Pairs of each kind that :meth:`fit` draws, or all of a kind where there are fewer. Defaults
        to ten per row, but at least 20,000 and at most 200,000.
    n_neighbors : int or None, default=10
        After the random pairs, :meth:`fit` learns again from each row's nearest rows of its own
        class and of other classes, this many of each. None or ``alpha=0`` keeps the random pairs.
    n_components : int, optional
        Keep this many leading components of the optimum. Defaults to the number of features, or
        past the :doc:`limit </inputs>` of a full matrix to a low rank, usually 128.
    solver : {"auto", "projected_gradient", "cvxpy"}, default="auto"
        Both reach the same optimum. "auto" is "projected_gradient", the faster.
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
        The map L, of the size that ``scale`` sets. Its outputs are uncorrelated on the training
        rows, and fall in variance. With ``diagonal=True`` it is a diagonal matrix, or the rows of
        one that give the most variance.
    n_components_ : int
        The number of rows of ``components_``.
    alpha_ : float
        The strength that was used.
    objective_ : float
        The objective of the last pass. If ``n_components`` cut the optimum, it is the published
        objective of what is left.
    duality_gap_ : float
        (objective - proven lower bound) / objective, or NaN if the rank is limited.
    converged_ : bool
        Whether the last pass met ``tol``.
    n_iter_ : int
        The number of iterations over all passes.
    history_ : list of dict
        The "pass", "iteration", "seconds", "objective" and "duality_gap" after each iteration.
    near_pairs_ : bool
        Whether :meth:`fit` learned from near pairs. See :doc:`/mmc` for when it does not.
    prior_ : str
        The kind of prior that was chosen. It has no effect if ``alpha=0``.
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
    Xing, Ng, Jordan and Russell (2002). Distance metric learning, with application to clustering
    with side-information. Advances in Neural Information Processing Systems 15.

    Examples
    --------
    >>> from metriclearn import MMC
    >>> X = [[0, 0], [0.1, 5], [1, 0], [1.1, 5]]
    >>> mmc = MMC().fit_pairs(X, [[0, 1], [2, 3], [0, 2], [1, 3]], [True, True, False, False])
    >>> similar, dissimilar = mmc.paired_distances([X[0], X[0]], [X[1], X[2]])
    >>> bool(similar < dissimilar)
    True
    """

    _: KW_ONLY
    alpha: float | str = "auto"
    prior: str = "auto"
    squared: bool = False
    diagonal: bool = False
    scale: str = "sum"
    n_pairs: int | None = None
    n_neighbors: int | None = 10
    n_components: int | None = None
    solver: str = "auto"
    tol: float = 1e-3
    max_iter: int = 10_000
    warm_start: bool = False
    n_jobs: int | None = None
    verbose: bool = False
    random_state: Any = None

    _stored = ("alpha_",)

    def _check_parameters(self) -> None:
        super()._check_parameters()
        if self.alpha != "auto":
            check_number("alpha", self.alpha, allow_low=True)
        check_option("scale", self.scale, ("sum", "mean"))
        check_option("prior", self.prior, PRIORS)
        check_flag("squared", self.squared)
        check_flag("diagonal", self.diagonal)
        check_option("solver", self.solver, SOLVERS)

    def _prior_and_neighbors(self) -> tuple[Any, int | None]:
        return (self.prior, self.n_neighbors) if self.alpha else ("diagonal", None)

    def _default_components(self, X: Samples) -> int:
        return X.shape[1] if self.diagonal else default_rank(X)

    def _is_low_rank(self, X: Samples) -> bool:
        return needs_low_rank(X) and not self.diagonal

    def _solve(
        self,
        context: FitContext,
        similar: WeightedPairs,
        dissimilar: WeightedPairs,
        start: Array | None,
        n_components: int,
        limits: Limits,
    ) -> Solution:
        kind = DiagonalProblem if self.diagonal else FullProblem
        if self.alpha == "auto":
            n_similar = len(distinct_pairs(similar.pairs))
            self.alpha_ = 2 * scarcity(context.X, context.scales, n_similar)
        else:
            self.alpha_ = float(self.alpha)
        options = Options(self.alpha_, bool(self.squared), self.solver, *limits)
        problem = kind(context, similar, dissimilar, options)
        solution = problem.solve(start, n_components, context.history)
        size = (
            dissimilar.weights.sum() ** (0.5 if self.squared else 1) if self.scale == "mean" else 1
        )
        if context.subspace is not None:  # the bound holds only within it
            solution = replace(solution, gap=np.nan)
            for record in context.history.records:
                record["duality_gap"] = np.nan
        return replace(solution, factor=size * solution.factor)
