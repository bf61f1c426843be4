"""Information-theoretic metric learning."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils.validation import validate_data

from metriclearn._typing import Array, SamplesLike
from metriclearn._validation import check_number
from metriclearn.linear._fit_context import FitContext
from metriclearn.linear._near_prior import NearPriorProblem
from metriclearn.linear._pair_learner import Limits, PairLearner, WeightedPairs
from metriclearn.linear._prior import check_prior
from metriclearn.linear._working_basis import MOST_DIMENSIONS
from metriclearn.objectives.pair_losses import bound_violations
from metriclearn.solvers.solution import Solution


class ITML(PairLearner):
    """The metric nearest to a prior that keeps similar pairs close and dissimilar pairs far.

    With d the squared distance under A, and φ(t) = t - log t - 1, it minimises::

        tr(A A₀⁻¹) - log det(A A₀⁻¹) - n_features
            + gamma (Σ_similar φ(max(1, d / near)) + Σ_dissimilar φ(min(1, d / far)))

    This is the problem of Davis et al. (2007), with its slack variables at their optimum.
    The parameters and attributes not listed here are those of :class:`MMC`.

    Parameters
    ----------
    gamma : float, default=0.1
        The price of a violated bound.
    bounds : (near, far), optional
        Squared distances. They default to the pairs' 5th and 95th percentiles under the prior.
    prior : {"auto", "diagonal", "isotropic"} or ndarray, default="auto"
        As for :class:`MMC`, or A₀ itself.
    tol : float, default=1e-2

    Attributes
    ----------
    bounds_ : ndarray of shape (2,)

    Examples
    --------
    >>> from sklearn.datasets import load_wine
    >>> from metriclearn import ITML
    >>> X, y = load_wine(return_X_y=True)
    >>> ITML().partial_fit(X[::2], y[::2]).partial_fit(X[1::2], y[1::2]).converged_
    True
    """

    _needs_both_kinds = False
    _stored = ("bounds_", "_whole_matrix")
    _whole_matrix: Array | None
    _is_updating = False

    def __init__(
        self,
        *,
        gamma: float = 0.1,
        bounds: ArrayLike | None = None,
        prior: str | ArrayLike = "auto",
        n_pairs: int | None = None,
        n_neighbors: int | None = 10,
        n_components: int | None = None,
        tol: float = 1e-2,
        max_iter: int = 10_000,
        warm_start: bool = False,
        n_jobs: int | None = None,
        verbose: bool = False,
        random_state: Any = None,
    ) -> None:
        self.gamma = gamma
        self.bounds = bounds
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
        problem = NearPriorProblem(context, self._prior_and_neighbors()[0], pairs)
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
        solution = problem.solve(loss, 1, prices / bounds, start, *limits)
        self._latest = problem, solution, context.scales
        return problem.in_features(solution, n_components)

    def _finish(self, solution: Solution, *others: Any) -> None:
        """Also keep the matrix at full rank, as the prior of a later update."""
        problem, whole, scales = self.__dict__.pop("_latest")
        self._whole_matrix = None
        if len(scales) <= MOST_DIMENSIONS:
            factor = problem.in_features(whole, len(scales)).factor
            # A feature that has been constant so far may vary later.
            self._whole_matrix = (
                factor.T @ factor + np.diag(scales == 0) * np.median(scales[scales > 0]) ** 2
            )
        super()._finish(solution, *others)

    @contextmanager
    def _updating(self, X: SamplesLike) -> Iterator[None]:
        if hasattr(self, "components_"):
            validate_data(self, X, accept_sparse="csr", reset=False)
            if self._whole_matrix is None:
                raise ValueError(
                    f"Updates need at most {MOST_DIMENSIONS:,} features. Use PCA first."
                )
            self._is_updating = True
        try:
            yield
        finally:
            self.__dict__.pop("_is_updating", None)

    def partial_fit(self, X: SamplesLike, y: ArrayLike) -> Self:
        """Update the metric from a batch of labelled rows, as :meth:`partial_fit_pairs` does."""
        with self._updating(X):
            return self.fit(X, y)

    def partial_fit_pairs(
        self,
        X: SamplesLike,
        pairs: ArrayLike,
        same: ArrayLike,
        sample_weight: ArrayLike | None = None,
    ) -> Self:
        """Update the metric from new pairs, with the arguments of :meth:`fit_pairs`.

        The current metric becomes the prior, and earlier pairs are not kept. A lower ``gamma``
        forgets more slowly. The first batch sets the prior and, unless they are given, the bounds.
        """
        with self._updating(X):
            return self.fit_pairs(X, pairs, same, sample_weight)
