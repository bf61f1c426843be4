"""Metric learning from similar and dissimilar pairs."""

import warnings
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from metriclearn._linalg import take_rows
from metriclearn._progress import progress_bar
from metriclearn._threads import start_workers
from metriclearn._typing import Array, Samples, SamplesLike
from metriclearn._validation import (
    check_count,
    check_flag,
    check_indices,
    check_number,
    check_option,
    check_pair_labels,
    check_weights,
    encode_labels,
    make_generator,
    unchanged_on_error,
)
from metriclearn.base import ConvexLearner
from metriclearn.constraints._classes import group_by_class, order_by_content
from metriclearn.constraints._sampling import sample_pairs
from metriclearn.distances._scatter import identical_rows
from metriclearn.linear._mmc_problem import DiagonalProblem, FullProblem, Settings, WeightedPairs
from metriclearn.linear._prior import PRIORS, prior_scales
from metriclearn.solvers.solution import History

SOLVERS = ("auto", "projected_gradient", "cvxpy")


class MMC(ConvexLearner):
    """DOC"""

    def __init__(
        self,
        *,
        alpha: float = 1.0,
        prior: str = "auto",
        squared: bool = False,
        diagonal: bool = False,
        n_pairs: int | None = None,
        n_components: int | None = None,
        solver: str = "auto",
        tol: float = 1e-3,
        max_iter: int = 10_000,
        warm_start: bool = False,
        n_jobs: int | None = None,
        verbose: bool = False,
        random_state: Any = None,
    ) -> None:
        self.alpha = alpha
        self.prior = prior
        self.squared = squared
        self.diagonal = diagonal
        self.n_pairs = n_pairs
        self.n_components = n_components
        self.solver = solver
        self.tol = tol
        self.max_iter = max_iter
        self.warm_start = warm_start
        self.n_jobs = n_jobs
        self.verbose = verbose
        self.random_state = random_state

    def _check_parameters(self) -> None:
        check_number("alpha", self.alpha, allow_low=True)
        check_option("prior", self.prior, PRIORS)
        check_flag("squared", self.squared)
        check_flag("diagonal", self.diagonal)
        check_count("n_pairs", self.n_pairs, allow_none=True)
        check_option("solver", self.solver, SOLVERS)
        self._check_solver_parameters()

    def fit(self, X: SamplesLike, y: ArrayLike) -> Self:
        """Learn from random pairs within and between classes.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
        y : array-like of shape (n_samples,)

        Returns
        -------
        self
        """
        with unchanged_on_error(self):
            self._check_parameters()
            X, n_components = self._validate_training_samples(X)
            classes = group_by_class(encode_labels(y, X.shape[0])[1], order_by_content(X))
            kinds = sample_pairs(classes, self.n_pairs, make_generator(self.random_state))
            similar, dissimilar = (WeightedPairs(pairs, np.ones(len(pairs))) for pairs in kinds)
            self._fit(take_rows(X, classes.order), similar, dissimilar, n_components)
        return self

    def fit_pairs(
        self,
        X: SamplesLike,
        pairs: ArrayLike,
        same: ArrayLike,
        sample_weight: ArrayLike | None = None,
    ) -> Self:
        """Learn from pairs that are marked similar or dissimilar.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
        pairs : array-like of int, of shape (m, 2)
            Row indices into X.
        same : array-like of shape (m,)
            Booleans, 0 and 1, or -1 and +1. True and 1 mean similar.
        sample_weight : array-like of shape (m,), optional
            A weight of 0 drops a pair, and a weight of 2 repeats it.

        Returns
        -------
        self
        """
        with unchanged_on_error(self):
            self._check_parameters()
            X, n_components = self._validate_training_samples(X)
            listed = check_indices("pairs", pairs, 2, X.shape[0])
            is_similar = check_pair_labels(same, len(listed))
            weighted = WeightedPairs(listed, check_weights(sample_weight, len(listed)))
            counts = weighted.weights > 0
            similar, dissimilar = (weighted.where(counts & kind) for kind in (is_similar, ~is_similar))
            for name, kind in (("similar", similar), ("dissimilar", dissimilar)):
                if len(kind.pairs) == 0:
                    raise ValueError(f"No {name} pair has a positive weight, and MMC needs one.")
            self._fit(X, similar, dissimilar, n_components)
        return self

    def _fit(
        self, X: Samples, similar: WeightedPairs, dissimilar: WeightedPairs, n_components: int
    ) -> None:
        identical = identical_rows(X, dissimilar.pairs)
        if identical.all():
            raise ValueError("Every dissimilar pair joins identical rows, which no metric can part.")
        if identical.any():
            warnings.warn(
                f"Skipped {identical.sum()} dissimilar pairs of identical rows, "
                "which no metric can part.",
                stacklevel=3,
            )
            dissimilar = dissimilar.where(~identical)
        # Rows outside every pair must not shape the prior, or cost time.
        is_used = np.zeros(X.shape[0], bool)
        is_used[similar.pairs] = is_used[dissimilar.pairs] = True
        if not is_used.all():
            X, positions = take_rows(X, np.flatnonzero(is_used)), np.cumsum(is_used) - 1
            similar = similar._replace(pairs=positions[similar.pairs])
            dissimilar = dissimilar._replace(pairs=positions[dissimilar.pairs])

        start: Array | None = self.components_ if self._starts_warm() else None
        with start_workers(self.n_jobs) as workers, progress_bar("MMC", self.verbose) as show:
            history = History(show)
            settings = Settings(
                float(self.alpha), bool(self.squared), self.solver, self.tol, self.max_iter
            )
            scales = prior_scales(X, self.prior if self.alpha else "diagonal")
            kind = DiagonalProblem if self.diagonal else FullProblem
            problem = kind(X, scales, similar, dissimilar, settings, workers)
            solution = problem.solve(start, n_components, history)
        self._store(solution.factor, solution, history)
