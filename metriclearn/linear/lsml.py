"""Least squared-residual metric learning."""

from dataclasses import KW_ONLY
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from metriclearn._lazy import in_fixed_order, in_memory
from metriclearn._typing import Array, SamplesLike
from metriclearn._validation import check_indices, check_number, unchanged_on_error
from metriclearn.base import estimator_parameters
from metriclearn.linear._fit_context import FitContext, distinct_constraints, open_context
from metriclearn.linear._pair_learner import Limits, PairLearner, WeightedPairs
from metriclearn.linear._penalised_pairs import PenalisedPairs
from metriclearn.linear._prior import check_prior
from metriclearn.objectives.pair_losses import squared_residuals
from metriclearn.objectives.penalties import LogDetPenalty
from metriclearn.solvers.solution import Solution


def _matched(similar: WeightedPairs, dissimilar: WeightedPairs) -> tuple[Array, Array]:
    """Match the pairs into quadruplets, in a fixed way so that a repeat is exactly a weight."""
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


@estimator_parameters
class LSML(PairLearner):
    """A metric learned from comparisons of the form "a and b are closer than c and e".

    With d the distance under A, not squared, it minimises::

        Σ [d(a, b) - d(c, e)]₊²  +  alpha (tr(A A₀⁻¹) - log det(A A₀⁻¹) - n_features)

    Pairs and labels become comparisons by matching each similar pair with a dissimilar one.

    Parameters
    ----------
    center : bool, default=False
        Subtract ``mean_`` in ``transform``. Distances stay the same, and survive a cast to float32
        even if a feature lies far from zero.
    alpha : float or "auto", default="auto"
        The strength of the pull towards the prior. It must be positive. "auto" is 1 for continuous
        features. Few comparisons restrain a rare category, so it rises with the share of such
        features, by up to 1 for every 30 comparisons.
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
    alpha_ : float
        The strength that was used.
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
    Liu, Guo, Zhang, Jojic and Wang (2012). Metric learning from relative comparisons by minimizing
    squared residual. IEEE International Conference on Data Mining.

    Examples
    --------
    >>> from metriclearn import LSML
    >>> X = [[0, 0], [0, 3], [1, 0], [2, 1]]
    >>> LSML().fit_quadruplets(X, [[0, 1, 0, 2], [0, 1, 2, 3]]).converged_
    True
    """

    _: KW_ONLY
    alpha: float | str = "auto"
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

    _stored = ("alpha_",)

    def _check_parameters(self) -> None:
        super()._check_parameters()
        if self.alpha != "auto":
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
        problem = PenalisedPairs(context, self.prior, np.vstack([listed[:, :2], listed[:, 2:]]))
        if self.alpha == "auto":
            self.alpha_ = 1 + context.rarity * float(weights.sum()) / 30
        else:
            self.alpha_ = float(self.alpha)
        loss = partial(squared_residuals, weights=weights)
        stiffness = np.tile(weights, 2) / 50 / self.alpha_
        solution = problem.solve(
            loss, partial(LogDetPenalty, self.alpha_), stiffness, start, limits
        )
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
            The training rows.
        quadruplets : array-like of int, of shape (m, 4)
            Row indices into X. The first two rows should be closer than the last two.
        sample_weight : array-like of shape (m,), optional
            A weight of 0 drops a quadruplet, and a weight of 2 repeats it.

        Returns
        -------
        self
            The fitted learner.
        """
        with unchanged_on_error(self):
            self._check_parameters()
            X, n_components = self._validate_training_samples(X)
            rows, listed, weights = distinct_constraints(
                "quadruplets", X, quadruplets, 4, sample_weight
            )
            start = self.components_ if self._starts_warm() else None
            with open_context(self, X, self.prior, None, rows) as context:
                solution = self._solve_listed(
                    context, listed, weights, start, n_components, self._limits
                )
            self._finish(solution, context.history, 0)
        return self

    def fit_triplets(
        self, X: SamplesLike, triplets: ArrayLike, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Learn from triplets.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The training rows.
        triplets : array-like of int, of shape (m, 3)
            Row indices into X: anchor, positive, negative.
        sample_weight : array-like of shape (m,), optional
            A weight of 0 drops a triplet, and a weight of 2 repeats it.

        Returns
        -------
        self
            The fitted learner.
        """
        X, (triplets, sample_weight) = in_fixed_order(X), in_memory(triplets, sample_weight)
        listed = check_indices("triplets", triplets, 3, np.shape(X)[0])
        return self.fit_quadruplets(X, listed[:, [0, 1, 0, 2]], sample_weight)
