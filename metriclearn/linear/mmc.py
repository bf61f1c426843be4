"""Metric learning from similar and dissimilar pairs."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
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
from metriclearn.constraints._classes import ClassRanges, group_by_class, order_by_content
from metriclearn.constraints._nearest import nearest_pairs
from metriclearn.constraints._sampling import default_count, sample_pairs
from metriclearn.distances._scatter import identical_rows
from metriclearn.linear._frame import check_dimensions
from metriclearn.linear._mmc_problem import PairSolver, Settings, WeightedPairs
from metriclearn.linear._prior import PRIORS, prior_scales
from metriclearn.solvers.solution import History, Solution

SOLVERS = ("auto", "projected_gradient", "cvxpy")
# Neighbours are ranked in this many leading components, which bounds the search's cost.
MOST_RANKING_COMPONENTS = 128


class MMC(ConvexLearner):
    """A metric that draws similar pairs together and keeps dissimilar pairs apart.

    With d the squared distance under a positive semidefinite A, ``alpha=0`` is the problem of
    Xing, Ng, Jordan and Russell (2002)::

        minimise Σ_similar d   subject to   Σ_dissimilar √d ≥ 1

    Its optimum usually has a rank of 1 to 3, so the default adds a log-det term that keeps A at
    full rank. See :doc:`/mmc`.

    Parameters
    ----------
    alpha : float, default=2.0
        The strength of the pull towards the prior.
    prior : {"auto", "diagonal", "isotropic"}, default="auto"
        The prior is Euclidean on standardised features ("diagonal") or on the features as given
        ("isotropic"). "auto" takes the second only where it gives plainly better neighbours on
        the training labels.
    squared : bool, default=False
        Constrain Σ_dissimilar d instead. This has a closed form, of rank one if ``alpha=0``.
    diagonal : bool, default=False
        Learn one weight for each feature.
    n_pairs : int, optional
        Pairs of each kind that :meth:`fit` draws, or all of a kind where there are fewer.
        Defaults to ten per row, but at least 20,000 and at most 200,000.
    n_neighbors : int or None, default=10
        After the random pairs, :meth:`fit` learns again from each row's nearest rows of its own
        class and of other classes, this many of each. None or ``alpha=0`` keeps the random pairs.
    n_components : int, optional
        Keep this many leading components of the optimum. Defaults to the number of features.
    solver : {"auto", "projected_gradient", "cvxpy"}, default="auto"
        Both reach the same optimum. "auto" is "projected_gradient", the faster.
    tol : float, default=1e-3
        Stop once ``duality_gap_`` is at most this.
    max_iter : int, default=10000
    warm_start : bool, default=False
        Start from the last fit. The problem stays the same.
    n_jobs : int, optional
        Threads. None takes as many as BLAS is allowed, and -1 takes every core.
        The result does not depend on it.
    verbose : bool, default=False
        Show a progress bar with the objective and the gap.
    random_state : int, RandomState or Generator, optional
        Seeds the pairs that :meth:`fit` draws.

    Attributes
    ----------
    components_ : ndarray of shape (n_components, n_features)
        The map L, scaled so that the dissimilar sum is exactly 1. Its outputs are uncorrelated on
        the training rows, and fall in variance. With ``diagonal=True`` it is a diagonal matrix, or
        the rows of one that give the most variance.
    objective_ : float
        If ``n_components`` cut the optimum, the published objective of what is left.
    duality_gap_ : float
        (objective - proven lower bound) / objective, or NaN if ``n_components`` cut the optimum.
    converged_ : bool
    n_iter_ : int
    history_ : list of dict
        "pass", "iteration", "seconds", "objective" and "duality_gap" after each iteration.
    prior_ : str
        The prior that was chosen. It has no effect if ``alpha=0``.
    n_features_in_ : int
    feature_names_in_ : ndarray of str
        Only if X had column names.

    Examples
    --------
    >>> from metriclearn import MMC
    >>> X = [[0, 0], [0.1, 5], [1, 0], [1.1, 5]]
    >>> mmc = MMC().fit_pairs(X, [[0, 1], [2, 3], [0, 2], [1, 3]], [True, True, False, False])
    >>> similar, dissimilar = mmc.paired_distances([X[0], X[0]], [X[1], X[2]])
    >>> bool(similar < dissimilar)
    True
    """

    def __init__(
        self,
        *,
        alpha: float = 2.0,
        prior: str = "auto",
        squared: bool = False,
        diagonal: bool = False,
        n_pairs: int | None = None,
        n_neighbors: int | None = 10,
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
        self.n_neighbors = n_neighbors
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
        check_count("n_neighbors", self.n_neighbors, allow_none=True)
        check_option("solver", self.solver, SOLVERS)
        self._check_solver_parameters()

    def fit(self, X: SamplesLike, y: ArrayLike) -> Self:
        """Learn from pairs within and between classes: random ones, and then near ones.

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
            X, generator = take_rows(X, classes.order), make_generator(self.random_state)
            similar, dissimilar = map(_unweighted, sample_pairs(classes, self.n_pairs, generator))
            dissimilar, n_skipped = _separable(X, dissimilar)
            start = self.components_ if self._starts_warm() else None
            with self._pair_solver(X, classes) as solver:
                if self.alpha and self.n_neighbors:
                    n_ranking = min(n_components, MOST_RANKING_COMPONENTS)
                    first = solver.solve(similar, dissimilar, None, n_ranking).factor
                    n_anchors = (self.n_pairs or default_count(X.shape[0])) // self.n_neighbors
                    anchors = np.sort(generator.permutation(X.shape[0])[: max(1, n_anchors)])
                    alike, unlike = nearest_pairs(
                        X @ first.T, classes, anchors, self.n_neighbors, solver.workers
                    )
                    # Among many copies, the nearest rows may say nothing. Random pairs then stay.
                    alike, unlike = (pairs[~identical_rows(X, pairs)] for pairs in (alike, unlike))
                    if len(alike) and len(unlike):
                        similar, dissimilar = _unweighted(alike), _unweighted(unlike)
                solution = solver.solve(similar, dissimilar, start, n_components)
            self._finish(solution, solver.history, n_skipped)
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
            similar, dissimilar = (
                weighted.where(counts & kind) for kind in (is_similar, ~is_similar)
            )
            for name, kind in (("similar", similar), ("dissimilar", dissimilar)):
                if len(kind.pairs) == 0:
                    raise ValueError(f"No {name} pair has a positive weight, and MMC needs one.")
            dissimilar, n_skipped = _separable(X, dissimilar)
            # Rows that are in no pair must not shape the prior, or cost time.
            is_used = np.zeros(X.shape[0], bool)
            is_used[similar.pairs] = is_used[dissimilar.pairs] = True
            if not is_used.all():
                X, positions = take_rows(X, np.flatnonzero(is_used)), np.cumsum(is_used) - 1
                similar = similar._replace(pairs=positions[similar.pairs])
                dissimilar = dissimilar._replace(pairs=positions[dissimilar.pairs])
            start = self.components_ if self._starts_warm() else None
            with self._pair_solver(X, None) as solver:
                solution = solver.solve(similar, dissimilar, start, n_components)
            self._finish(solution, solver.history, n_skipped)
        return self

    def _finish(self, solution: Solution, history: History, n_skipped: int) -> None:
        if n_skipped:
            warnings.warn(
                f"Skipped {n_skipped} dissimilar pairs of identical rows, which no metric can part.",
                stacklevel=3,
            )
        self._store(solution.factor, solution, history)

    @contextmanager
    def _pair_solver(self, X: Samples, classes: ClassRanges | None) -> Iterator[PairSolver]:
        if not self.diagonal:
            check_dimensions(X)
        with start_workers(self.n_jobs) as workers, progress_bar("MMC", self.verbose) as show:
            history = History(show)
            settings = Settings(
                float(self.alpha), bool(self.squared), self.solver, self.tol, self.max_iter
            )
            prior = self.prior if self.alpha else "diagonal"
            scales, self.prior_ = prior_scales(X, prior, classes, workers)
            yield PairSolver(X, scales, bool(self.diagonal), settings, workers, history)


def _unweighted(pairs: Array) -> WeightedPairs:
    return WeightedPairs(pairs, np.ones(len(pairs)))


def _separable(X: Samples, dissimilar: WeightedPairs) -> tuple[WeightedPairs, int]:
    """The pairs of unequal rows, and the number of the others."""
    identical = identical_rows(X, dissimilar.pairs)
    if identical.all():
        raise ValueError("Every dissimilar pair joins identical rows, which no metric can part.")
    return dissimilar.where(~identical) if identical.any() else dissimilar, int(identical.sum())
