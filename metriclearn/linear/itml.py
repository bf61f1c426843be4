"""Information-theoretic metric learning."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import KW_ONLY
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from sklearn.utils.validation import check_is_fitted, validate_data

from metriclearn._lazy import in_fixed_order, in_memory
from metriclearn._linalg import dense
from metriclearn._typing import Array, Samples, SamplesLike
from metriclearn._validation import (
    check_complete,
    check_number,
    make_generator,
    read_labels,
    unchanged_on_error,
)
from metriclearn.base import estimator_parameters
from metriclearn.constraints import group_by_class, sample_dissimilar
from metriclearn.linear._fit_context import FitContext
from metriclearn.linear._pair_learner import Limits, PairLearner, WeightedPairs
from metriclearn.linear._penalised_pairs import PenalisedPairs
from metriclearn.linear._prior import check_prior
from metriclearn.linear._working_basis import MOST_DIMENSIONS
from metriclearn.objectives.pair_losses import bound_violations
from metriclearn.objectives.penalties import LogDetPenalty
from metriclearn.solvers.solution import History, Solution

# Rows that wait for partners are learned from once there are this many.
LEAST_GATHERED_ROWS = 50


def _has_both_kinds(codes: Array) -> bool:
    """Say whether class codes give both a similar and a dissimilar pair."""
    return bool(0 < codes.max() < len(codes) - 1)


@estimator_parameters
class ITML(PairLearner):
    """The metric nearest to a prior that keeps similar pairs close and dissimilar pairs far.

    With d the squared distance under A, and φ(t) = t - log t - 1, it minimises::

        tr(A A₀⁻¹) - log det(A A₀⁻¹) - n_features
            + gamma (Σ_similar φ(max(1, d / near)) + Σ_dissimilar φ(min(1, d / far)))

    This is information-theoretic metric learning, with its slack variables at their optimum.

    Parameters
    ----------
    center : bool, default=False
        Subtract ``mean_`` in ``transform``. Distances stay the same, and survive a cast to float32
        even if a feature lies far from zero.
    gamma : float, default=0.1
        The price of a violated bound.
    bounds : (near, far), optional
        The squared distances that similar pairs should stay within and dissimilar pairs beyond.
        They default to the pairs' 5th and 95th percentiles under the prior.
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
    tol : float, default=1e-2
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
    bounds_ : ndarray of shape (2,)
        The bounds that were used.
    n_waiting_ : int
        The number of rows that :meth:`partial_fit` holds back, and has not learned from.
    objective_ : float
        The objective of the last pass.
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
    Davis, Kulis, Jain, Sra and Dhillon (2007). Information-theoretic metric learning. International
    Conference on Machine Learning.

    Examples
    --------
    >>> from sklearn.datasets import load_wine
    >>> from metriclearn import ITML
    >>> X, y = load_wine(return_X_y=True)
    >>> ITML().partial_fit(X[::2], y[::2]).partial_fit(X[1::2], y[1::2]).converged_
    True
    """

    _: KW_ONLY
    gamma: float = 0.1
    bounds: ArrayLike | None = None
    prior: str | ArrayLike = "auto"
    n_pairs: int | None = None
    n_neighbors: int | None = 10
    n_components: int | None = None
    tol: float = 1e-2
    max_iter: int = 10_000
    warm_start: bool = False
    n_jobs: int | None = None
    verbose: bool = False
    random_state: Any = None

    _needs_both_kinds = False
    _stored = ("bounds_", "_whole_matrix", "_waiting")
    _is_updating = False
    _waiting = None

    def _check_parameters(self) -> None:
        super()._check_parameters()
        check_number("gamma", self.gamma)
        check_prior(self.prior)
        if self.bounds is not None:
            if np.shape(self.bounds) != (2,):
                raise ValueError(f"bounds must be two squared distances, not {self.bounds!r}.")
            for bound in np.asarray(self.bounds).tolist():
                check_number("Each of bounds", bound)

    def _prior_and_neighbors(self) -> tuple[Any, int | None]:
        return self._whole_matrix if self._is_updating else self.prior, self.n_neighbors

    def _solve(
        self,
        context: FitContext,
        similar: WeightedPairs,
        dissimilar: WeightedPairs,
        start: Array | None,
        n_components: int,
        limits: Limits,
    ) -> Solution:
        pairs, weights = (np.concatenate(both) for both in zip(similar, dissimilar, strict=True))
        problem = PenalisedPairs(context, self._prior_and_neighbors()[0], pairs)
        if self.bounds is not None:
            self.bounds_ = np.array(self.bounds, dtype=np.float64)
        elif not self._is_updating:
            distances = problem.prior_distances()
            counted = weights * (distances > 0) if distances.any() else weights
            percentiles = np.percentile(distances, [5, 95], weights=counted, method="inverted_cdf")
            self.bounds_ = np.where(percentiles > 0, percentiles, 1.0)
        is_similar = np.arange(len(pairs)) < len(similar.pairs)
        bounds, prices = self.bounds_[1 - is_similar], self.gamma * weights
        loss = partial(bound_violations, is_similar=is_similar, bounds=bounds, weights=prices)
        solution = problem.solve(loss, partial(LogDetPenalty, 1.0), prices / bounds, start, limits)
        self._latest = problem, solution, context.scales
        return problem.in_features(solution, n_components)

    def _finish(self, solution: Solution, *others: Any) -> None:
        """Also keep the matrix at full rank, as the prior of a later update."""
        problem, whole, scales = self.__dict__.pop("_latest")
        self._whole_matrix: Array | None = None
        if len(scales) <= MOST_DIMENSIONS:
            factor = problem.in_features(whole, len(scales)).factor
            # A feature that has been constant so far may vary later.
            self._whole_matrix = (
                factor.T @ factor + np.diag(scales == 0) * np.median(scales[scales > 0]) ** 2
            )
        self._waiting = None
        super()._finish(solution, *others)

    @contextmanager
    def _updating(self, X: SamplesLike) -> Iterator[Samples]:
        """Check a batch against the first one, and keep what a fit would take from the batch."""
        with unchanged_on_error(self):
            is_first = not hasattr(self, "components_")
            rows = validate_data(
                self, check_complete(X), accept_sparse="csr", dtype=np.float64, reset=is_first
            )
            if rows.shape[1] > MOST_DIMENSIONS and not is_first:
                raise ValueError(
                    f"Updates need at most {MOST_DIMENSIONS:,} features. Use PCA first."
                )
            self._is_updating = not is_first and self._whole_matrix is not None
            names = ["feature_names_in_", "_waiting", *["mean_", "var_"] * self._is_updating]
            kept = {name: value for name, value in vars(self).items() if name in names}
            yield rows
            del self._is_updating
            self.__dict__.update(kept)

    @property
    def n_waiting_(self) -> int:
        """The number of rows that :meth:`partial_fit` holds back, and has not learned from."""
        check_is_fitted(self, "components_")
        return 0 if self._waiting is None else len(self._waiting[1])

    def _start_as_euclidean(self, rows: Samples) -> None:
        self._check_parameters()
        n_components = self._validate_training_samples(np.repeat(dense(rows[:1]), 2, axis=0))[1]
        self.prior_, self.bounds_, self._whole_matrix = "isotropic", np.full(2, np.nan), None
        identity = np.eye(n_components, rows.shape[1])
        self._store(identity, Solution(identity, 0.0, 0.0, True, 0), History())

    def _learn_from_any(self, rows: Samples, labels: Array) -> None:
        """Learn from a batch that may lack similar or dissimilar pairs altogether."""
        codes = read_labels(labels)[1]
        if _has_both_kinds(codes):
            self.fit(rows, labels)
            return
        # Either every pair is similar or none is, so each row can be a class of its own.
        singles = group_by_class(np.arange(len(codes)))
        pairs = sample_dissimilar(singles, self.n_pairs, make_generator(self.random_state))
        self.fit_pairs(rows, pairs, np.equal(*codes[pairs.T]))

    def partial_fit(self, X: SamplesLike, y: ArrayLike, classes: ArrayLike | None = None) -> Self:
        """Update the metric from a batch of labelled rows, as :meth:`partial_fit_pairs` does.

        A batch that lacks similar or dissimilar pairs, such as one row, waits for later batches
        until 50 rows have gathered. The metric is Euclidean until the first update.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The training rows.
        y : array-like of shape (n_samples,)
            The class of each row.
        classes : array-like, optional
            Ignored, since a new class may appear in any batch. It is accepted for scikit-learn's
            tools for incremental learning.

        Returns
        -------
        self
            The fitted learner.
        """
        X, y = in_memory(X, y)
        with self._updating(X) as rows:
            names, codes = read_labels(y, rows.shape[0])
            labels, is_ready = names[codes], _has_both_kinds(codes) and self._waiting is None
            if self._waiting is not None:
                stack = sparse.vstack if sparse.issparse(rows) else np.vstack
                rows = stack([self._waiting[0], rows])
                labels = np.concatenate([self._waiting[1], labels], dtype=object)
                read_labels(labels)  # refuses another kind of label now, and not batches later
            if is_ready := is_ready or len(labels) >= LEAST_GATHERED_ROWS:
                self._learn_from_any(rows, labels)
            elif not hasattr(self, "components_"):
                self._start_as_euclidean(rows)
        self._waiting = None if is_ready else (np.array(dense(rows)), labels.astype(object))
        return self

    def partial_fit_pairs(
        self,
        X: SamplesLike,
        pairs: ArrayLike,
        same: ArrayLike,
        sample_weight: ArrayLike | None = None,
    ) -> Self:
        """Update the metric from new pairs.

        The current metric becomes the prior, and earlier pairs are not kept. A lower ``gamma``
        forgets more slowly. The first batch sets the prior and, unless they are given, the bounds.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The training rows.
        pairs : array-like of int, of shape (m, 2)
            Row indices into X.
        same : array-like of shape (m,)
            Booleans, 0 and 1, or -1 and +1. True and 1 mean similar.
        sample_weight : array-like of shape (m,), optional
            A weight of 0 drops a pair, and a weight of 2 repeats it.

        Returns
        -------
        self
            The fitted learner.
        """
        with self._updating(X := in_fixed_order(X)):
            return self.fit_pairs(X, pairs, same, sample_weight)
