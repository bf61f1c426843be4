"""Least squared-residual metric learning."""

from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from metriclearn._typing import Array, SamplesLike
from metriclearn._validation import check_indices, check_number, unchanged_on_error
from metriclearn.linear._fit_context import FitContext, distinct_constraints, open_context
from metriclearn.linear._near_prior import NearPriorProblem
from metriclearn.linear._pair_learner import Limits, PairLearner, WeightedPairs
from metriclearn.linear._prior import check_prior
from metriclearn.objectives.pair_losses import squared_residuals
from metriclearn.solvers.solution import Solution


def _matched(similar: WeightedPairs, dissimilar: WeightedPairs) -> tuple[Array, Array]:
    """Quadruplets that use every pair. The matching is fixed, so a repeat is exactly a weight."""
    sides = []
    for pairs, weights in (similar, dissimilar):
        keys, copies = np.unique(pairs[:, 0] * 2**31 + pairs[:, 1], return_inverse=True)
        sides.append(
            WeightedPairs(np.column_stack(np.divmod(keys, 2**31)), np.bincount(copies, weights))
        )
    count, generator = max(len(side.pairs) for side in sides), np.random.default_rng(0)
    near, far = (
        side.where(np.resize(generator.permutation(len(side.pairs)), count)) for side in sides
    )
    return np.hstack([near.pairs, far.pairs]), near.weights * far.weights


class LSML(PairLearner):
    """A metric from comparisons: "a and b are closer than c and d" (Liu et al., 2012).

    With d the distance under A, not squared, it minimises::

        Σ [d(a, b) - d(c, d)]₊²  +  alpha (tr(A A₀⁻¹) - log det(A A₀⁻¹) - n_features)

    Pairs and labels become comparisons by matching each similar pair with a dissimilar one.
    The parameters and attributes not listed here are those of :class:`MMC`.

    Parameters
    ----------
    alpha : float, default=1.0
        The strength of the pull towards the prior. It must be positive.
    prior : {"auto", "diagonal", "isotropic"} or ndarray, default="auto"
        As for :class:`MMC`, or A₀ itself.
    tol : float, default=1e-2

    Examples
    --------
    >>> from metriclearn import LSML
    >>> X = [[0, 0], [0, 3], [1, 0], [2, 1]]
    >>> LSML().fit_quadruplets(X, [[0, 1, 0, 2], [0, 1, 2, 3]]).converged_
    True
    """

    def __init__(
        self,
        *,
        alpha: float = 1.0,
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
        self.alpha = alpha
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
        check_number("alpha", self.alpha)
        check_prior(self.prior)

    def _solve_listed(
        self,
        context: FitContext,
        listed: Array,
        weights: Array,
        start: Array | None,
        rank: int,
        limits: Limits,
    ) -> Solution:
        problem = NearPriorProblem(context, self.prior, np.vstack([listed[:, :2], listed[:, 2:]]))
        loss, stiffness = partial(squared_residuals, weights=weights), np.tile(weights, 2) / 50
        solution = problem.solve(loss, self.alpha, stiffness, start, *limits)
        return problem.in_features(solution, rank)

    def _solve(
        self,
        context: FitContext,
        similar: WeightedPairs,
        dissimilar: WeightedPairs,
        start: Array | None,
        n_components: int,
        limits: Limits,
    ) -> Solution:
        return self._solve_listed(
            context, *_matched(similar, dissimilar), start, n_components, limits
        )

    def fit_quadruplets(
        self, X: SamplesLike, quadruplets: ArrayLike, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Learn from comparisons of two pairs.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
        quadruplets : array-like of int, of shape (m, 4)
            Row indices into X. The first two rows should be closer than the last two.
        sample_weight : array-like of shape (m,), optional

        Returns
        -------
        self
        """
        with unchanged_on_error(self):
            self._check_parameters()
            X, n_components = self._validate_training_samples(X)
            X, listed, weights = distinct_constraints(
                "quadruplets", X, quadruplets, 4, sample_weight
            )
            start = self.components_ if self._starts_warm() else None
            with open_context(self, X, self.prior, None) as context:
                solution = self._solve_listed(
                    context, listed, weights, start, n_components, self._limits
                )
            self._finish(solution, context.history, 0)
        return self

    def fit_triplets(
        self, X: SamplesLike, triplets: ArrayLike, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Learn from row indices (anchor, positive, negative), of shape (m, 3)."""
        listed = check_indices("triplets", triplets, 3, np.shape(X)[0])
        return self.fit_quadruplets(X, listed[:, [0, 1, 0, 2]], sample_weight)
